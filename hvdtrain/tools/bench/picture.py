"""The plot of `hvdtrain bench`: throughput, efficiency, and the parts of a step."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import NullLocator, PercentFormatter

from hvdtrain.files import figures
from hvdtrain.tools.bench.report import Report


def draw(report: Report, output: Path) -> None:
    measured = {scaling: report[scaling] for scaling in ("weak", "strong") if report[scaling]}
    with figures.drawing(output, "--output") as figure:
        figure.set_size_inches(13, 4)
        figure.suptitle(report["model"])
        throughput, efficiency, parts = figure.subplots(1, 3)
        for scaling, rows in measured.items():
            throughput.plot(_column(rows, "ranks"), _column(rows, "examples_per_second"), "o-", label=scaling)
            efficiency.plot(_column(rows, "ranks"), _column(rows, "efficiency"), "o-", label=f"{scaling}, measured")
        counts = _column(next(iter(measured.values())), "ranks")
        projected = report["projection"]["rows"] if report["projection"] else []
        if projected:
            bounds = (_column(projected, key) for key in ("ranks", "efficiency", "efficiency_overlapped"))
            efficiency.fill_between(*bounds, alpha=0.3, linestyle="--", label="weak, projected")
        _over_ranks(throughput, counts, "examples a second")
        _over_ranks(
            efficiency, sorted({counts[0], *_column(projected, "ranks")}) if projected else counts, "efficiency"
        )
        efficiency.yaxis.set_major_formatter(PercentFormatter(1))
        _stack(parts, {f"{scaling}\n{row['ranks']}": row for scaling, rows in measured.items() for row in rows})


def _column(rows: list[dict[str, Any]], key: str) -> list[Any]:
    return [row[key] for row in rows]


def _over_ranks(axes: Any, ticks: list[int], label: str) -> None:
    axes.set(xscale="log", xlabel="ranks", ylabel=label)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.legend()


def _stack(axes: Any, cases: dict[str, dict[str, Any]]) -> None:
    below = [0.0] * len(cases)
    for part in ("input", "compute", "waiting"):
        heights = [1000 * case[f"{part}_seconds"] for case in cases.values()]
        axes.bar(list(cases), heights, bottom=below, label=part)
        below = [low + height for low, height in zip(below, heights, strict=True)]
    axes.set(xlabel="ranks", ylabel="ms of a step", ylim=(0, 1.2 * max(below)))
    axes.legend(ncols=3, loc="upper center")
