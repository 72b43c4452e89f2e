"""Passing each step's values to the records and the progress display, without making the step wait."""

import time
from collections.abc import Mapping
from typing import Any

from hvdtrain.training.batch import Batch
from hvdtrain.training.progress import Progress
from hvdtrain.training.records import Records, plain

_FLUSH_SECONDS = 0.5


class Reporter:
    """Values stay tensors until a flush, since reading one waits for the device. Not collective."""

    def __init__(self, records: Records | None = None, progress: Progress | None = None) -> None:
        self._records, self._progress = records, progress
        self._pending: list[dict[str, Any]] = []
        self._next_flush = 0.0

    def begin(self, batch: Batch) -> None:
        if self._records or self._progress:
            self._pending.append({"step": batch.step, "epoch": batch.epoch})

    def add(self, values: Mapping[str, Any]) -> None:
        """Add to the entry of the step that is under way."""
        if self._pending:
            self._pending[-1].update({key: value for key, value in values.items() if key not in ("step", "epoch")})

    def end(self, batch: Batch) -> None:
        if self._progress:
            self._progress.count(batch.step, batch.size)
        if time.monotonic() >= self._next_flush:
            self.flush()

    def line(self, text: str) -> None:
        if self._progress:
            self._progress.line(text)

    def flush(self) -> None:
        entries, self._pending = self._pending, []
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        if entries and self._records:
            self._records.write([plain(entry) for entry in entries])
        if entries and self._progress:
            latest = plain(entries[-1])
            del latest["epoch"]
            self._progress.show(latest.pop("step"), latest)

    def require_written(self) -> None:
        self.flush()
        if self._records:
            self._records.require_written()

    def close(self) -> None:
        self.flush()
        for part in (self._records, self._progress):
            if part:
                part.close()
        self._records = self._progress = None
