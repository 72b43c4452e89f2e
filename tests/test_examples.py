import json

import pytest

from tests.harness import processes


def last_record(name, folder):
    processes.succeed([*processes.HVDTRAIN, "run", "-np", 2, processes.ROOT / f"examples/{name}.py"], cwd=folder)
    return json.loads((folder / "runs" / name / "metrics.jsonl").read_text().splitlines()[-1])


def test_fit_example_learns(tmp_path):
    assert last_record("fit", tmp_path)["val_accuracy"] > 0.9


def test_custom_loop_example_learns(tmp_path):
    assert last_record("custom_loop", tmp_path)["sample_mean"] == pytest.approx(2.0, abs=0.5)
