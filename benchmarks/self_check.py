"""Time the start of a `Loop` on two ranks with and without the self-check, in interleaved turns."""

import argparse
import os
import subprocess
import sys
import time

import hvdtrain
from benchmarks import quartiles
from hvdtrain.tools.bench.models import SPECS
from hvdtrain.tools.bench.settings import BenchSettings

_STEPPED = "first step at"


def take_one_step(name: str) -> None:
    world = hvdtrain.init(0)

    from hvdtrain.tools.bench import trainer

    built = trainer.build(BenchSettings(model=name))
    size, state = built.per_rank * world.size, {"model": built.model, "optimizer": built.optimizer}
    loop = hvdtrain.Loop(built.examples(size), state=state, batch_size=size, steps=1, verbose=0)
    step = loop.step(built.step)
    for batch in loop:
        step(batch)
    if world.is_chief:
        print(_STEPPED, time.monotonic())


def seconds_to_first_step(name: str, *, checked: bool) -> float:
    rank = [sys.executable, "-m", "benchmarks.self_check", "--as-rank", name]
    variables = os.environ | {"HVDTRAIN_SELF_CHECK": str(int(checked))}
    started = time.monotonic()
    output = subprocess.check_output([sys.executable, "-m", "hvdtrain", "run", "-np", "2", *rank], env=variables)
    return float(output.decode().partition(_STEPPED)[2].split()[0]) - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="the timed starts with the check, and as many without")
    parser.add_argument("--models", nargs="+", choices=SPECS, default=list(SPECS))
    parser.add_argument("--as-rank", choices=SPECS, help=argparse.SUPPRESS)
    asked = parser.parse_args()
    if asked.as_rank:
        return take_one_step(asked.as_rank)
    if asked.turns < 2:
        parser.error("a spread needs two turns or more")
    print("| model | seconds without the check | with it, times as long |\n| --- | --- | --- |")
    for name in asked.models:
        times: dict[bool, list[float]] = {False: [], True: []}
        for turn in range(asked.turns):
            for checked in (False, True)[:: -1 if turn % 2 else 1]:
                times[checked].append(seconds_to_first_step(name, checked=checked))
        ratios = [on / off for off, on in zip(times[False], times[True], strict=True)]
        print(
            f"| {name} | {quartiles.describe(times[False], '.1f')} | {quartiles.describe(ratios, '.2f')} |", flush=True
        )
    return None


if __name__ == "__main__":
    main()
