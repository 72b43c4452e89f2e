"""COCO's results file, and its scores by pycocotools."""

import contextlib
import io
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hvdtrain import InputError
from hvdtrain.workloads.maskrcnn.coco import Dataset, Photo, key_of
from hvdtrain.workloads.maskrcnn.data import Classes
from hvdtrain.workloads.maskrcnn.results import Detection


def category_ids(classes: Classes, dataset: Dataset) -> dict[int, Any]:
    """For each label, the id of the category of that name in `dataset`, which may number them in its own way."""
    by_name, trained = (
        {name: number for number, name in dataset.categories.items()},
        zip(*vars(classes).values(), strict=True),
    )
    found = {
        label: dataset.written[number if dataset.categories.get(number) == name else by_name[name]]
        for label, (number, name) in enumerate(trained, 1)
        if name in by_name
    }
    if not found:
        raise InputError(
            f"{dataset.source} has none of the run's categories, such as {classes.category_names[0]!r}; "
            "give them the same names"
        )
    return found


def as_results(photo: Photo, detections: list[Detection], ids: dict[int, Any]) -> list[dict[str, Any]]:
    return [
        {"image_id": photo.id, "category_id": ids[one["label"]]}
        | {key: one[key] for key in ("bbox", "score", "segmentation")}
        for one in detections
        if one["label"] in ids
    ]


def score(dataset: Dataset, found: list[dict[str, Any]], kind: str) -> list[float]:
    """Print COCO's table for `kind`, which is `bbox` or `segm`, and return its twelve numbers."""
    # Numbered afresh, since pycocotools cannot sort ids of mixed types, and takes an id of 0 for no match.
    numbers = {photo.id: number for number, photo in enumerate(sorted(dataset.photos, key=_order), 1)}
    truth = [
        {"image_id": numbers[photo.id], "category_id": one.category, "iscrowd": int(one.is_crowd), "area": one.area}
        | {"bbox": list(one.bbox), "segmentation": one.mask}
        for photo in dataset.photos
        for one in photo.instances
    ]
    # A mask's size must be its own, which pycocotools computes only where there is no box.
    kept = "bbox" if kind == "bbox" else "segmentation"
    claims = [
        {"image_id": numbers[one["image_id"]], "category_id": key_of(one["category_id"])}
        | {"score": one["score"], kept: one[kept]}
        for one in found
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        reference = _indexed(dataset, numbers, truth)
        evaluation = COCOeval(reference, reference.loadRes(claims) if claims else _indexed(dataset, numbers, []), kind)
        evaluation.evaluate()
        evaluation.accumulate()
    evaluation.summarize()
    return [float(value) for value in evaluation.stats]


def _order(photo: Photo) -> tuple[bool, Any]:
    return isinstance(photo.id, str), photo.id


def _indexed(dataset: Dataset, numbers: dict[Any, int], annotations: list[dict[str, Any]]) -> Any:
    index: Any = COCO()
    index.dataset = {
        "info": {},
        "images": [{"id": numbers[photo.id], "height": photo.height, "width": photo.width} for photo in dataset.photos],
        "categories": [{"id": number, "name": name} for number, name in dataset.categories.items()],
        "annotations": [one | {"id": number} for number, one in enumerate(annotations, 1)],
    }
    index.createIndex()
    return index
