"""The settings that every training command has. Flags are derived from these classes."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain import InputError


def setting(default: Any, meaning: str, *, least: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning, "least": least})


@dataclass(frozen=True)
class TrainingSettings:
    data: Path | None = setting(None, "where the data is")
    run_dir: Path | None = setting(None, "the folder to write to, and to resume from")
    seed: int | None = setting(0, "the seed of the weights, the order and dropout", least=0)
    steps: int | None = setting(None, "stop after this step; a later call with a larger value continues", least=1)
    checkpoint_every: int | None = setting(None, "steps between checkpoints (default: ten minutes)", least=1)
    keep_checkpoints: int = setting(3, "how many of the newest checkpoints stay on disk", least=1)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, least = getattr(self, field.name), field.metadata["least"]
            if value is not None and least is not None and not least <= value < float("inf"):
                raise InputError(f"--{field.name.replace('_', '-')} is {value}; give {least} or more")
        if self.data is not None and not self.data.exists():
            raise InputError(f"{self.data} does not exist; check --data")
