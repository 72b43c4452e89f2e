"""`metrics.jsonl` and the TensorBoard events: one entry for each step. The chief's alone."""

import json
import math
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Tensors and arrays as Python numbers and lists, and anything else that JSON lacks as text."""
    return {str(key): _plain(value) for key, value in values.items()}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return plain(value)
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    return array.tolist() if array.dtype.kind in "biuf" else str(value)


class Records:
    def __init__(self, folder: Path, steps_kept: int) -> None:
        """Continue after the step `steps_kept`. Later ones were lost with a run that died, and are taken again."""
        path = folder / "metrics.jsonl"
        self._lines = path.open("a", encoding="utf-8")
        self._lines.truncate(_length_up_to(path, steps_kept))
        self._events = tf.io.TFRecordWriter(
            str(folder / f"events.out.tfevents.{time.time_ns()}.{socket.gethostname()}")
        )
        self._event(file_version="brain.Event:2")
        # TensorBoard forgets what it has from this step on.
        self._event(step=steps_kept + 1, session_log=tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START))

    def _event(self, **fields: Any) -> None:
        self._events.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())

    def write(self, entries: list[dict[str, Any]]) -> None:
        for entry in entries:
            scalars = {key: value for key, value in entry.items() if isinstance(value, int | float)}
            # JSON has no NaN.
            line = entry | {key: None for key, value in scalars.items() if not math.isfinite(value)}
            self._lines.write(json.dumps(line) + "\n")
            values = [{"tag": key, "simple_value": value} for key, value in scalars.items() if key != "step"]
            self._event(step=entry["step"], summary={"value": values})
        self._lines.flush()
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _length_up_to(path: Path, step: int) -> int:
    length = 0
    with path.open("rb") as lines:
        for line in lines:
            try:
                if json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                # Someone's edit may stay. The half line of a run that died may not.
                pass
            length += len(line) if line.endswith(b"\n") else 0
    return length
