"""Scoring a trained network on annotated photos."""

import json

import hvdtrain
from hvdtrain.files import outputs
from hvdtrain.files.locations import Location
from hvdtrain.workloads import notices
from hvdtrain.workloads.maskrcnn import data, detector, scoring
from hvdtrain.workloads.maskrcnn.coco import Dataset
from hvdtrain.workloads.maskrcnn.model import MaskRcnn
from hvdtrain.workloads.maskrcnn.settings import EvaluateSettings


def evaluate(settings: EvaluateSettings) -> None:
    trained, classes = hvdtrain.on_chief(data.trained_with, settings.run_dir)
    dataset, output = hvdtrain.on_chief(data.to_evaluate, settings)
    for warning in dataset.warnings:
        hvdtrain.on_chief(notices.warn, warning)
    ids, found = hvdtrain.on_chief(scoring.category_ids, classes, dataset), list[scoring.Result]()
    step = detector.detect(
        dataset.photos,
        MaskRcnn(trained, len(classes.category_ids)),
        (settings.run_dir, settings.checkpoint),
        lambda photo, detections: found.extend(scoring.as_results(photo, detections, ids)),
    )
    hvdtrain.on_chief(_report, dataset, found, output, step)


def _report(dataset: Dataset, found: list[scoring.Result], output: Location, step: int) -> None:
    try:
        print(f"Found {len(found):,} objects in the {len(dataset.photos):,} images of {dataset.source} at step {step}")
        with outputs.writing(output, "--output") as partial:
            partial.write_text(json.dumps(found) + "\n")
        print(f"Wrote {output}")
    finally:
        _print_scores(dataset, found)


def _print_scores(dataset: Dataset, found: list[scoring.Result]) -> None:
    if not any(photo.instances for photo in dataset.photos):
        print(f"{dataset.source} has no annotations to score them by", flush=True)
        return
    has_mask = [one.has_mask for photo in dataset.photos for one in photo.instances if not one.is_crowd]
    summary, kinds = [], {"bbox": "box", "segm": "mask"}
    if bare := has_mask.count(False):
        print(f"{bare:,} of the {len(has_mask):,} objects have a box and no mask, and count only in the box scores")
        kinds = kinds if any(has_mask) else {"bbox": "box"}
    for kind, name in kinds.items():
        print(f"{name.capitalize()} scores:")
        mean, at_half, *_ = scoring.score(dataset, found, kind)
        summary.append(f"{name} AP {mean:.3f}  {name} AP50 {at_half:.3f}")
    print("  ".join(summary), flush=True)
