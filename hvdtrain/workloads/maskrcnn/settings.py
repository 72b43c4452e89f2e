"""The settings of `hvdtrain maskrcnn`. The defaults are tensorpack's recipe."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, Self

from hvdtrain import InputError
from hvdtrain.files.locations import Location
from hvdtrain.workloads.settings import ImageSettings, TrainingSettings, setting

_SMALL: dict[str, Any] = {
    "backbone": "resnet18",
    "frozen_stages": 3,
    "short_side": 320,
    "long_side": 512,
    "channels": 64,
    "box_units": 256,
    "anchor_size": 16,
    "proposals": 500,
    "rois": 128,
    "batch_size": 2,
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "weight_decay": 0.0,
    "schedule_steps": 900,
    "warmup_steps": 50,
}
_DATA = "a folder in COCO's layout, with annotations/instances_SPLIT.json and SPLIT/"
_ANNOTATIONS = "a COCO annotation file, in place of --data"
_IMAGES = "the folder of its images (default: beside it)"
_DRAWN_ON = "whether annotations refer to images after their EXIF orientation, or before"
_FRAMES = ("upright", "stored")
_RUN = "the folder of the training run"
_CHECKPOINT = "the step of the weights (default: the newest)"


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ImageSettings, TrainingSettings):
    data: Path | None = setting(None, _DATA)
    split: str = setting("train2017", "the part of --data")
    annotations: Path | None = setting(None, _ANNOTATIONS)
    images: Path | None = setting(None, _IMAGES)
    drawn_on: str | None = setting(None, f"{_DRAWN_ON} (default: as they show)", choices=_FRAMES)
    run_dir: Location | None = setting(
        None, "the folder to write to, and to resume from (default: runs/maskrcnn-PRESET)"
    )
    preset: str = setting("published", "small has other defaults, for two cores", choices=("published", "small"))
    backbone: str = setting("resnet50", "the network under the pyramid", choices=("resnet18", "resnet50", "resnet101"))
    initial_checkpoint: str = setting("imagenet", "its first weights; also hf:OWNER/NAME, a file, or none")
    frozen_stages: int = setting(1, "of its four stages, how many stay as they are, with the stem", least=0)
    batch_size: int = setting(8, "images a step, over all ranks", least=1)
    optimizer: str = setting("sgd", "sgd has momentum 0.9", choices=("sgd", "adam"))
    learning_rate: float = setting(0.01, "the default follows --batch-size", least=0)
    schedule_steps: int = setting(180_000, "the length of the run; the default follows --batch-size", least=1)
    warmup_steps: int = setting(1000, "over which the rate rises from zero", least=0)
    weight_decay: float = setting(1e-4, "the L2 penalty on kernels", least=0)
    crowds_as_objects: bool = setting(False, "ignore iscrowd, which CVAT sets on every painted mask")
    flip: bool = setting(True, "mirror half of the images (default: yes)")
    short_side: int = setting(800, "images are scaled to this short side", least=32)
    long_side: int = setting(1333, "unless the long side would exceed this", least=32)
    channels: int = setting(256, "of the pyramid and the mask head", least=1)
    box_units: int = setting(1024, "of the box head's two layers", least=1)
    anchor_size: int = setting(32, "at the finest level; it doubles at each of the other four", least=1)
    proposals: int = setting(2000, "kept for an image in training; inference keeps half", least=2)
    rois: int = setting(512, "of those, how many the heads train on", least=4)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        preset = _SMALL if given.get("preset") == "small" else {}
        usual, chosen = cls(**preset), cls(**{**preset, **given})
        growth = chosen.batch_size / usual.batch_size
        scaled = {
            "learning_rate": usual.learning_rate * (growth if usual.optimizer == "sgd" else math.sqrt(growth)),
            "schedule_steps": math.ceil(usual.schedule_steps / growth),
        }
        if chosen.optimizer != usual.optimizer and "learning_rate" not in given:
            raise InputError(f"the default rate is not for {chosen.optimizer}; give --learning-rate too")
        return cls(**{**preset, **scaled, **given})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.frozen_stages > 4:
            raise InputError(f"--frozen-stages is {self.frozen_stages}; give 4 or less")
        if self.long_side < self.short_side:
            raise InputError(f"--long-side is {self.long_side}; give at least the {self.short_side} of --short-side")


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(ImageSettings):
    run_dir: Location = setting(MISSING, _RUN)
    data: Path | None = setting(None, f"{_DATA} (default: the run's)")
    split: str = setting("val2017", "the part of --data")
    annotations: Path | None = setting(None, _ANNOTATIONS)
    images: Path | None = setting(None, _IMAGES)
    drawn_on: str | None = setting(None, f"{_DRAWN_ON} (default: the run's, or as they show)", choices=_FRAMES)
    checkpoint: int | None = setting(None, _CHECKPOINT, least=1)
    output: Location | None = setting(None, "COCO results JSON (default: in the run folder)")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(ImageSettings):
    run_dir: Location = setting(MISSING, _RUN)
    images: Path = setting(MISSING, "an image, or a folder of them")
    checkpoint: int | None = setting(None, _CHECKPOINT, least=1)
    output: Location | None = setting(None, "the folder for the pictures (default: predictions in the run folder)")
    min_score: float = setting(0.5, "of what is drawn", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_score > 1:
            raise InputError(f"--min-score is {self.min_score}; give 1 or less")

    @property
    def folder(self) -> Location:
        return self.output or self.run_dir / "predictions"
