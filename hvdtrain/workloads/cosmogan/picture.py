"""The figure of `hvdtrain cosmogan validate`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hvdtrain.workloads.cosmogan.comparison import Summary

_SHOWN = 3
_LABELS = {
    "histogram": ("pixel value", "share of the pixels"),
    "power": ("waves across a map", "power"),
    "v0": ("threshold", "V0: area"),
    "v1": ("threshold", "V1: boundary"),
    "v2": ("threshold", "V2: Euler characteristic"),
}


def draw(figure: Figure, summaries: dict[str, Summary], examples: dict[str, np.ndarray]) -> None:
    """Both dictionaries have `real` and `generated`. `examples` are of shape (maps, side, side)."""
    figure.set_size_inches(12, 7)
    figure.suptitle("means, with bands of one standard deviation from map to map", size=10)
    panels = figure.subplot_mosaic([["histogram", "power", "maps"], ["v0", "v1", "v2"]])
    for name, (x_label, y_label) in _LABELS.items():
        axes = panels[name]
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params("x", nbins=5)
        for (side, summary), style in zip(summaries.items(), ("-", "--"), strict=True):
            curve = summary.curves[name]
            (line,) = axes.plot(curve.x, curve.mean, style, label=f"{side} ({summary.count:,} maps)")
            axes.fill_between(
                curve.x, curve.mean - curve.spread, curve.mean + curve.spread, color=line.get_color(), alpha=0.2, lw=0
            )
        if name in ("histogram", "power"):
            _make_logarithmic(axes, np.concatenate([summary.curves[name].mean for summary in summaries.values()]))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels["power"].set_xscale("log", base=2)
    panels["power"].xaxis.set_major_formatter("{x:g}")
    panels["power"].legend(frameon=False, loc="upper right")
    _draw_examples(panels["maps"], examples)


def _make_logarithmic(axes: Axes, means: np.ndarray) -> None:
    if len(positive := means[means > 0]):
        axes.set(yscale="log", ylim=(positive.min() / 2, positive.max() * 3))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")


def _draw_examples(axes: Axes, examples: dict[str, np.ndarray]) -> None:
    axes.set_axis_off()
    low, high = np.quantile(examples["real"], [0.001, 0.999])
    for row, (side, maps) in enumerate(examples.items()):
        for column, one in enumerate(maps[:_SHOWN]):
            inset = axes.inset_axes((column / _SHOWN, 0.5 - row / 2, 0.96 / _SHOWN, 0.48), xticks=[], yticks=[])
            inset.imshow(one, cmap="magma", vmin=low, vmax=high)
            inset.set_ylabel("" if column else side)
