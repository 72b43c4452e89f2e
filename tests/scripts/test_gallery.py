"""Scripts in the styles of Keras's examples, which never mention hvdtrain, give one result on any number of ranks."""

import pickle
import sys
from pathlib import Path

import pytest

from tests.harness import processes
from tests.harness.models import assert_close

GALLERY = Path(__file__).parent / "gallery"
ALL = sorted(path.stem for path in GALLERY.glob("*.py"))
FEW = ["adamatch", "barlow_twins", "bidirectional_lstm", "dcgan", "masked_language_model", "simclr"]
# Each script begins as it would in a process of its own, and one launch serves them all.
IN_TURN = """
import os, pickle, runpy, sys
import keras

results = {}
for path in sys.argv[1:]:
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
    results[path] = runpy.run_path(path, run_name="__main__")["result"]
with open(f"{os.getpid()}.pickle", "wb") as file:
    pickle.dump(results, file)
"""


def results_on(count, names, folder):
    """Those of each rank."""
    folder.mkdir()
    (folder / "in_turn.py").write_text(IN_TURN)
    scripts = [GALLERY / f"{name}.py" for name in names]
    command = [*processes.HVDTRAIN, "run", "-np", count, "--seed", 0, sys.executable, "in_turn.py", *scripts]
    done = processes.run(command, cwd=folder, timeout=60 + 30 * len(names))
    assert done.returncode == 0 and "hvdtrain: warning" not in done.stderr, done.stderr
    found = [pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")]
    assert len(found) == count
    return found


@pytest.mark.parametrize(
    ("names", "counts"), [(FEW, [3]), pytest.param(ALL, [2, 3], marks=pytest.mark.long)], ids=["few", "all"]
)
def test_unchanged_scripts_give_the_result_of_one_rank(names, counts, tmp_path):
    (expected,) = results_on(1, names, tmp_path / "1")
    for count in counts:
        for found in results_on(count, names, tmp_path / str(count)):
            assert_close(found, expected)
