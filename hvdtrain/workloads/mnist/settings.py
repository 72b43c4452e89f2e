"""The settings of `hvdtrain mnist`. The defaults are the published ones."""

from dataclasses import dataclass
from pathlib import Path

from hvdtrain import InputError
from hvdtrain.files.locations import Location
from hvdtrain.workloads.settings import TrainingSettings, setting


@dataclass(frozen=True, kw_only=True)
class MnistSettings(TrainingSettings):
    data: Path | None = setting(None, "a folder of IDX files, or mnist.npz (default: download MNIST)")
    run_dir: Location | None = setting(None, "the folder to write to, and to resume from (default: runs/DATA-npN-bsB)")
    batch_size: int = setting(1024, "examples a step, over all ranks", least=1)
    epochs: int = setting(10, "passes over the training set", least=1)
    learning_rate: float = setting(1e-3, "Adam's learning rate", least=0)
    mirror: str | None = setting(None, "the URL of a folder to download MNIST from, in place of the public ones")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mirror is not None and not self.mirror.startswith(("http://", "https://")):
            raise InputError(f"--mirror is {self.mirror!r}; give an http:// or https:// URL, or a folder as --data")
