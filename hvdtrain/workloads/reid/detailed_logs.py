"""`--detailed-logs`: raw arrays with a row for each step, each beside a JSON file of its type and shape."""

import json
from pathlib import Path

import numpy as np

from hvdtrain import InputError

FORMAT = 1


def write(run_dir: Path, step: int, steps: int, rows: dict[str, np.ndarray]) -> None:
    for name, row in rows.items():
        path = run_dir / name
        try:
            if not (about := path.with_suffix(".json")).exists() or not path.exists():
                with path.open("ab") as file:
                    file.truncate(steps * row.nbytes)
                about.write_text(json.dumps({"format": FORMAT, "dtype": row.dtype.str, "shape": [steps, *row.shape]}))
            with path.open("r+b") as file:
                file.seek((step - 1) * row.nbytes)
                file.write(row.tobytes())
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}; mend that, and run again") from None
