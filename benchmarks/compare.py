"""Time the MNIST network's step on two ranks, in interleaved rounds. Run it on a quiet machine."""

import argparse
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.stopwatch import MARK, PER_RANK, TIMED, WARM_UP

RANKS = 2
ROOT = Path(__file__).parents[1]
PEER = ROOT / ".venv-peer"
TWO_SETTINGS = {"TF_ENABLE_ONEDNN_OPTS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
BUILD_STOCK = """
from hvdtrain.runtime import horovod_build, horovod_patches
horovod_patches.PATCHES = horovod_patches.TO_BUILD
horovod_build.setup(force=True)
"""


@dataclass(frozen=True)
class Contender:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)

    def milliseconds(self) -> tuple[float, float]:
        """A step's, on the slower rank: over the whole run, and in its quickest stretch."""
        inherited = {name: value for name, value in os.environ.items() if name not in TWO_SETTINGS}
        result = subprocess.run(
            self.command, cwd=ROOT, env=inherited | self.variables, capture_output=True, text=True, timeout=900
        )
        reports = [json.loads(line.partition(MARK)[2]) for line in result.stdout.splitlines() if MARK in line]
        if result.returncode or len(reports) != RANKS:
            raise SystemExit(f"{self.name} failed:\n{result.stdout}{result.stderr}")
        if len({report["weights"] for report in reports}) > 1:
            raise SystemExit(f"the replicas of {self.name} ended with different weights")
        return max(report["ms"] for report in reports), max(report["quickest"] for report in reports)


def contenders() -> list[Contender]:
    ours = [sys.executable, "-m", "hvdtrain", "run", "-np", str(RANKS), "python", "-m", "benchmarks.ours"]
    stock = [str(PEER / "bin/horovodrun"), "-np", str(RANKS), "python", "-m", "benchmarks.stock_horovod"]
    peer = {"PATH": f"{PEER / 'bin'}{os.pathsep}{os.environ['PATH']}", "TF_USE_LEGACY_KERAS": "1"}
    return [
        Contender("the limit: our step, Horovod never started", [*ours, "limit"]),
        Contender("hvdtrain.Loop, as in `hvdtrain mnist`", [*ours, "loop"]),
        Contender("hvdtrain.fit", [*ours, "fit"]),
        Contender("stock Horovod, the two settings, pinned", [*stock, "pinned"], peer | TWO_SETTINGS),
        Contender("stock Horovod, the two settings", stock, peer | TWO_SETTINGS),
        Contender("stock Horovod, as it comes", stock, peer),
    ]


def prepare_peer() -> None:
    """An environment with tf-keras. hvdtrain is in it only to get Horovod to compile."""
    if (PEER / "ready").exists():
        return
    release = ".".join(importlib.metadata.version("tensorflow").split(".")[:2])
    subprocess.run([sys.executable, "-m", "venv", PEER], check=True)
    subprocess.run([PEER / "bin/pip", "install", "--quiet", "--editable", ROOT, f"tf-keras=={release}.*"], check=True)
    subprocess.run([PEER / "bin/python", "-c", BUILD_STOCK], check=True)
    (PEER / "ready").touch()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    prepare_peer()
    entrants = contenders()
    times: dict[str, list[tuple[float, float]]] = {contender.name: [] for contender in entrants}
    for number in range(rounds):
        # Each round starts one further on, so that nobody always follows the same neighbour.
        for contender in entrants[number % len(entrants) :] + entrants[: number % len(entrants)]:
            times[contender.name].append(contender.milliseconds())
            print(f"round {number + 1}: {contender.name}: {times[contender.name][-1][0]:.1f} ms", file=sys.stderr)
    print(f"{RANKS} ranks, {PER_RANK} examples each; {rounds} rounds of {TIMED} steps\n")
    print(f"| step | median ms | range | of the limit | quickest {WARM_UP} steps, ms | of the limit |")
    print("| --- " * 6 + "|")
    limit = times[entrants[0].name]
    for name, own in times.items():
        whole = [run[0] for run in own]
        median, quickest = statistics.median(whole), min(run[1] for run in own)
        print(
            f"| {name} | {median:.1f} | {min(whole):.1f} to {max(whole):.1f} "
            f"| {statistics.median(run[0] for run in limit) / median:.0%} "
            f"| {quickest:.1f} | {min(run[1] for run in limit) / quickest:.0%} |"
        )


if __name__ == "__main__":
    main()
