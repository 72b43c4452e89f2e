"""Comparing generated maps with real ones."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from hvdtrain import InputError
from hvdtrain.files import figures, locations, outputs
from hvdtrain.workloads.cosmogan import comparison, data, picture
from hvdtrain.workloads.cosmogan.comparison import Summary
from hvdtrain.workloads.cosmogan.maps import MapFile, Maps
from hvdtrain.workloads.cosmogan.settings import ValidateSettings

FORMAT = 1


def validate(settings: ValidateSettings) -> None:
    folder, sets = settings.run_dir or Path(), _sets(settings)
    output, plot = settings.output or folder / "validation.json", settings.plot or folder / "validation.png"
    figures.require_format(plot)
    inputs = [locations.of(maps.name) for maps in sets.values()]
    outputs.require_apart(output, inputs, "--output")
    outputs.require_apart(plot, [*inputs, output], "--plot")
    real = comparison.summarise(sets["real"], settings.channel)
    summaries = {"real": real, "generated": comparison.summarise(sets["generated"], settings.channel, real.moments)}
    distances = comparison.distances(*summaries.values())
    for name, value in distances.items():
        print(f"{name:<24} {'undefined' if value is None else f'{value:.3f}'}")
    with outputs.writing(output, "--output") as partial:
        described = {side: _described(summary) for side, summary in summaries.items()}
        partial.write_text(json.dumps({"format": FORMAT, "distances": distances, **described}, indent=1) + "\n")
    with figures.drawing(plot, "--plot") as figure:
        picture.draw(figure, summaries, {side: _examples(maps)[..., settings.channel] for side, maps in sets.items()})
    print(f"Wrote {output} and {plot}")


def _sets(settings: ValidateSettings) -> dict[str, Maps]:
    real, generated = settings.data, settings.generated
    if settings.run_dir:
        trained, own = data.trained_with(settings.run_dir)
        real, generated = real or own, generated or settings.run_dir / "generated.npy"
        if not settings.generated and not generated.exists():
            raise InputError(f"{generated} does not exist; run `hvdtrain cosmogan sample`, or give --generated")
    assert generated is not None
    sets: dict[str, Maps] = {"real": MapFile(real) if real else data.to_train(trained), "generated": MapFile(generated)}
    if sets["real"].shape != sets["generated"].shape:
        shapes = [f"{maps.name} has maps of {'x'.join(map(str, maps.shape))}" for maps in sets.values()]
        raise InputError(f"{shapes[0]}, and {shapes[1]}; compare maps of one size")
    if settings.channel >= (channels := sets["real"].shape[2]):
        raise InputError(f"--channel is {settings.channel}, and channels count from 0; give less than {channels}")
    return sets


def _examples(maps: Maps) -> np.ndarray:
    rows = np.unique(np.linspace(0, len(maps) - 1, 3).astype(int))
    return np.concatenate([maps.read(range(row, row + 1)) for row in rows])


def _described(summary: Summary) -> dict[str, object]:
    curves = {name: {key: row.tolist() for key, row in vars(curve).items()} for name, curve in summary.curves.items()}
    return {"count": summary.count, **dataclasses.asdict(summary.moments), **curves}
