"""The time from the command to the end of a script's first step: `python -m benchmarks.start [TURNS]`.

Plain Python and `hvdtrain run` take turns on the same unchanged script.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hvdtrain.runtime import environment

_SCRIPT = """
import time
import keras
import numpy as np

layers = keras.layers
model = keras.Sequential(
    [keras.Input((28, 28, 1)), layers.Conv2D(32, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten(),
     layers.Dense(128, "relu"), layers.Dropout(0.5), layers.Dense(10, "softmax")]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
joined = time.time()
model.fit(np.random.rand(64, 28, 28, 1), np.random.randint(10, size=64), batch_size=64, verbose=0)
print(joined, time.time())
"""
_RUN = [sys.executable, "-m", "hvdtrain", "run", "-np"]
_COMMANDS = {"python": [sys.executable], "hvdtrain run -np 1": [*_RUN, "1"], "hvdtrain run -np 2": [*_RUN, "2"]}


def _seconds(command: list[str]) -> list[float]:
    """Until the model is compiled, until the first step has ended, and until the command has."""
    started = time.time()
    output = subprocess.run(command, env=environment.for_ranks(), capture_output=True, text=True, check=True).stdout
    return [moment - started for moment in (*map(float, output.split()), time.time())]


def main(turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "train.py")).write_text(_SCRIPT)
        times = [{name: _seconds([*words, str(script)]) for name, words in _COMMANDS.items()} for _ in range(turns)]
    print("| command | model compiled | first step ended | command ended |\n| --- | --- | --- | --- |")
    for name in _COMMANDS:
        cells = []
        for index in range(3):
            ratio = statistics.median(turn[name][index] / turn["python"][index] for turn in times)
            cells.append(f"{statistics.median(turn[name][index] for turn in times):.2f} s ({ratio:.2f})")
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
