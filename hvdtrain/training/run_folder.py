"""The files of a run. Only the chief touches them, so no shared file system is needed."""

import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from hvdtrain.runtime import notices
from hvdtrain.runtime.errors import InputError
from hvdtrain.training import atomic
from hvdtrain.training.checkpoint import Checkpoint, Damaged

FORMAT = 1

_KEPT = 3


class RunFolder:
    """The folder as one call of `fit` or one `Loop` sees it. Later calls on it are later stages."""

    def __init__(self, path: Path, stage: int) -> None:
        self.path, self._stage = path, stage

    def _checkpoints(self, stage: int) -> list[Path]:
        return sorted((self.path / "checkpoints").glob(f"stage-{stage}-step-*.zip"))

    def open(self) -> Checkpoint | None:
        """Create the folder, since callbacks may write into it, and return this stage's last whole checkpoint."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}; choose another run folder") from None
        self._require_ours()
        files = self._checkpoints(self._stage)
        for path in reversed(files):
            try:
                return Checkpoint.read(path)
            except Damaged as error:
                notices.warn(f"{path} is damaged ({error}); trying the checkpoint before it")
        if files:
            raise InputError(f"every checkpoint in {files[0].parent} is damaged; move them away to start again")
        return None

    def _require_ours(self) -> None:
        config = self.path / "config.json"
        if not config.is_file():
            return
        try:
            stored = json.loads(config.read_text(encoding="utf-8-sig"))
        except ValueError:
            stored = None
        if not isinstance(stored, dict) or "hvdtrain" not in stored:
            raise InputError(f"{config} was not written by hvdtrain; choose another run folder")
        if stored.get("format", FORMAT) > FORMAT:
            raise InputError(f"{self.path} has format {stored['format']}, from a later release; upgrade hvdtrain")

    def begin(self, config: Mapping[str, Any]) -> None:
        """Make the folder ready for further steps of this stage."""
        if self._checkpoints(self._stage + 1):
            raise InputError(
                f"{self.path} holds a later stage of training, which more steps of this one would undo; "
                "keep this stage as it was, or choose another run folder"
            )
        versions = {
            "format": FORMAT,
            "hvdtrain": importlib.metadata.version("hvdtrain"),
            "keras": keras.__version__,
        }
        try:
            (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
            with atomic.replacing(self.path / "config.json") as partial:
                partial.write_text(json.dumps(versions | dict(config), indent=2, default=str) + "\n")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; choose another run folder") from None

    def save(self, checkpoint: Checkpoint, step: int) -> None:
        path = self.path / "checkpoints" / f"stage-{self._stage}-step-{step:010d}.zip"
        checkpoint.write(path)
        # Any with a later step were found damaged, and must not push a whole one out.
        for old in [file for file in self._checkpoints(self._stage) if file <= path][:-_KEPT]:
            old.unlink()

    def export(self, name: str, model: Any) -> None:
        try:
            with atomic.replacing(self.path / f"{name}.keras") as partial:
                model.save(partial)
        except (NotImplementedError, TypeError, ValueError):
            notices.warn(f"{name} has no get_config that Keras can save; writing {name}.weights.h5 instead")
            with atomic.replacing(self.path / f"{name}.weights.h5") as partial:
                model.save_weights(partial)
