"""Drawing the loss of one or more runs above their accuracy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from hvdtrain.files import figures, outputs
from hvdtrain.files.locations import Location
from hvdtrain.tools import curves
from hvdtrain.tools.curves import Curves

_SMOOTHED_POINTS = 100


def plot(runs: Sequence[Location], output: Location) -> None:
    series = [curves.read(run) for run in runs]
    outputs.require_apart(output, runs, "--output")
    repeats = Counter(run.name for run in series)
    names = [run.name if repeats[run.name] == 1 else str(path) for run, path in zip(series, runs, strict=True)]
    with figures.drawing(output, "--output") as figure:
        draw(figure, series, names)


def draw(figure: Figure, series: Sequence[Curves], names: Sequence[str]) -> None:
    panels = 2 if any(len(run.accuracy) for run in series) else 1
    figure.set_size_inches(8, 1 + 2.7 * panels)
    axes = figure.subplots(panels, 1, sharex=True, squeeze=False)[:, 0]
    lines = [_draw_loss(axes[0], run.loss, f"C{index}") for index, run in enumerate(series)]
    axes[0].set_ylabel("training loss")
    losses = np.concatenate([run.loss[:, 1] for run in series])
    if len(finite := losses[np.isfinite(losses)]) and 0 < 10 * finite.min() < finite.max():
        axes[0].set_yscale("log")
        axes[0].yaxis.set_major_formatter("{x:g}")
        axes[0].yaxis.set_minor_formatter("")
    axes[0].legend(lines, names, frameon=False, ncols=1 + len(names) // 6)
    if panels == 2:
        for index, run in enumerate(series):
            axes[1].plot(*run.accuracy.T, color=f"C{index}", marker="o" if len(run.accuracy) < 60 else "", markersize=4)
        axes[1].set_ylabel("accuracy")
    axes[-1].set_xlabel("step")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    for panel in axes:
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)


def _draw_loss(axes: Axes, loss: np.ndarray, colour: str) -> Line2D:
    """A long run's loss is drawn faintly, with its moving average on top."""
    width = len(loss) // _SMOOTHED_POINTS
    if width < 2:
        return axes.plot(*loss.T, color=colour, marker="o" if len(loss) == 1 else "")[0]
    axes.plot(*loss.T, color=colour, alpha=0.2, linewidth=0.6)
    return axes.plot(*(np.convolve(row, np.ones(width) / width, "valid") for row in loss.T), color=colour)[0]
