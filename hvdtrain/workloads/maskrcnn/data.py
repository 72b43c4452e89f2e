"""Finding and checking what a command names."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from hvdtrain import InputError
from hvdtrain.files import outputs
from hvdtrain.files.locations import Location
from hvdtrain.workloads import arguments, images
from hvdtrain.workloads.maskrcnn import coco, examples
from hvdtrain.workloads.maskrcnn.coco import Dataset, Photo
from hvdtrain.workloads.maskrcnn.settings import EvaluateSettings, PredictSettings, TrainSettings

# A larger annotation file takes too long to read twice, so it is not checked before the ranks start.
_CHECKED_BYTES = 10 * 2**20


@dataclass(frozen=True)
class Classes:
    """The categories of a run, in the order of the network's outputs."""

    category_ids: list
    category_names: list


def check(settings: TrainSettings | EvaluateSettings | PredictSettings) -> None:
    """Raise if the data that the user named cannot be used."""
    if isinstance(settings, PredictSettings):
        to_predict(settings)
        return
    path, _ = _files(settings if isinstance(settings, TrainSettings) else _with_data(settings))
    if not path.is_file() or path.stat().st_size < _CHECKED_BYTES:
        if isinstance(settings, TrainSettings):
            to_train(settings)
        else:
            to_evaluate(settings)


def trained_with(run_dir: Location) -> tuple[TrainSettings, Classes]:
    stored = arguments.read(run_dir, "maskrcnn", TrainSettings)
    stored.pop("data", None)
    return TrainSettings(**stored), Classes(**arguments.read(run_dir, "maskrcnn", Classes))


def to_train(settings: TrainSettings) -> Dataset:
    dataset = _read(*_files(settings), settings, settings)
    if not any(
        not one.is_crowd and examples.has_area(one, photo) for photo in dataset.photos for one in photo.instances
    ):
        has_crowds = any(one.is_crowd for photo in dataset.photos for one in photo.instances)
        fix = "give --crowds-as-objects, as CVAT's exports need" if has_crowds else "give boxes and masks in pixels"
        raise InputError(f"{dataset.source} has no object to learn, other than crowds and masks of no area; {fix}")
    return dataset


def _read(path: Path, folders: list[Path], given: TrainSettings | EvaluateSettings, trained: TrainSettings) -> Dataset:
    """What is not `given` is as in the run."""
    if path.is_file() and path.stat().st_size >= _CHECKED_BYTES:
        print(f"Reading and checking {path}", flush=True)
    pixel_range, drawn_on = given.black_and_white or trained.black_and_white, given.drawn_on or trained.drawn_on
    dataset = coco.read(path, folders, pixel_range=pixel_range, drawn_on=drawn_on)
    for photo in dataset.photos if trained.crowds_as_objects else ():
        photo.instances[:] = [dataclasses.replace(one, is_crowd=False) for one in photo.instances]
    return dataset


def to_evaluate(settings: EvaluateSettings) -> tuple[Dataset, Location]:
    """The images, and the file for the results."""
    path, folders = _files(_with_data(settings))
    # Some tools give every split's file the same name, in a folder of its own.
    name = path.stem if path.stem.startswith("instances_") else f"{path.absolute().parent.name}_{path.stem}"
    output = settings.output or settings.run_dir / f"{name}_results.json"
    outputs.require_apart(output, [path], "--output")
    return _read(path, folders, settings, trained_with(settings.run_dir)[0]), output


def to_predict(settings: PredictSettings) -> list[Photo]:
    """The images to draw on. Each photo's `id` is the name of the picture to write."""
    trained, _ = trained_with(settings.run_dir)
    pixel_range = settings.black_and_white or trained.black_and_white
    if not settings.images.exists():
        raise InputError(f"{settings.images} does not exist; check --images")
    paths = [settings.images]
    if settings.images.is_dir():
        paths = sorted(p for p in settings.images.iterdir() if p.suffix.lower() in images.SUFFIXES and p.name[0] != ".")
    if not paths:
        raise InputError(f"{settings.images} has no images; give a folder of JPEG or PNG files")
    folder, stems = settings.folder, Counter(path.stem for path in paths)
    if isinstance(folder, Path) and folder.exists() and folder.samefile(paths[0].parent):
        raise InputError(f"{folder} holds the images themselves; choose another --output")
    photos, problems = [], []
    for place, path in enumerate(paths):
        try:
            picture = f"{path.stem if stems[path.stem] == 1 else path.name}_masks.jpg"
            header = images.inspect(path, whole=coco.is_read_whole(place, len(paths)), pixel_range=pixel_range)
            photos.append(Photo(picture, path, *header.upright, pixel_range=pixel_range))
        except images.Undecodable as error:
            problems.append(f"{path}: {error}")
    if problems:
        title = f"{len(problems):,} of the images cannot be read; mend or remove them"
        raise InputError("\n  ".join([title, *coco.shortened(problems)]))
    return photos


def _with_data(settings: EvaluateSettings) -> EvaluateSettings:
    own = arguments.read(settings.run_dir, "maskrcnn", TrainSettings).get("data")
    # If the run's --data was one annotation file, reusing it would score the training split instead of --split.
    return dataclasses.replace(settings, data=settings.data or (own if own and own.is_dir() else None))


def _files(settings: TrainSettings | EvaluateSettings) -> tuple[Path, list[Path]]:
    """The annotation file, and the folders that its images may be in."""
    path = settings.annotations or settings.data
    if path is None:
        raise InputError("no images were named; give --data in COCO's layout, or --annotations and --images")
    if path.is_dir():
        found = {one.stem.removeprefix("instances_"): one for one in sorted(path.glob("annotations/instances_*.json"))}
        if settings.split not in found:
            fix = f"choose --split from {', '.join(found)}" if found else "name the file with --annotations"
            raise InputError(f"{path} has no annotations/instances_{settings.split}.json; {fix}")
        path = found[settings.split]
    split, above = path.stem.removeprefix("instances_"), path.absolute().parent.parent
    beside = [above / split, above / "images" / split, path.parent, path.parent / "images", above / "images"]
    beside += [settings.data, settings.data / settings.split] if settings.data and settings.data.is_dir() else []
    return path, [settings.images] if settings.images else beside
