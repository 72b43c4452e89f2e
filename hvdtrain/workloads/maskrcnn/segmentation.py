"""COCO's forms of a mask, checked before pycocotools sees them, since its C code trusts what it is given."""

import warnings
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

Rle = dict[str, Any]

# How far outside its image a polygon may reach, in sides of the image.
_REACH = 10


class Broken(Exception):
    """The message continues a sentence about the annotation."""


def encode(mask: np.ndarray) -> Rle:
    """Booleans of shape (height, width), as text that JSON can hold."""
    return _as_text(coco_mask.encode(np.asfortranarray(mask, np.uint8)))


def decode(rle: Rle) -> np.ndarray:
    with warnings.catch_warnings():
        # pycocotools hands its array to NumPy in a way that NumPy 2 deprecates.
        warnings.simplefilter("ignore", DeprecationWarning)
        return np.asarray(coco_mask.decode(rle))


def as_rle(segmentation: Any, height: int, width: int) -> Rle:
    """From polygons, or from run lengths as numbers or as text."""
    if isinstance(segmentation, dict):
        return _from_runs(segmentation, height, width)
    if not isinstance(segmentation, list):
        raise Broken("has a segmentation that is neither polygons nor RLE")
    nested = any(isinstance(part, list) for part in segmentation)
    polygons = [numbers(part, "a polygon") for part in (segmentation if nested else [segmentation])]
    if any(len(polygon) % 2 or np.abs(polygon).max(initial=0) > _REACH * max(height, width) for polygon in polygons):
        raise Broken("has a polygon that is not pairs of x and y near the image")
    # pycocotools would take a polygon of two points for a box.
    if areas := [polygon.tolist() for polygon in polygons if len(polygon) >= 6]:
        return _as_text(coco_mask.merge(coco_mask.frPyObjects(areas, height, width)))
    return _from_runs({"size": [height, width], "counts": [height * width]}, height, width)


def numbers(values: Any, name: str) -> np.ndarray:
    try:
        found = np.array(values, float)
    except (TypeError, ValueError, OverflowError):
        found = np.array(np.nan)
    if found.ndim != 1 or not np.isfinite(found).all():
        raise Broken(f"has {name} that is not a list of numbers")
    return found


def _from_runs(runs: Rle, height: int, width: int) -> Rle:
    if runs.get("size") != [height, width]:
        raise Broken(f"has an RLE of size {runs.get('size')} in an image of height {height} and width {width}")
    if isinstance(runs.get("counts"), str):
        rle = {"size": [height, width], "counts": runs["counts"]}
        # Every character is five bits and a mark that more follow, which the last must not have.
        codes = np.frombuffer(rle["counts"].encode(), np.uint8) - 48
        if len(codes) and codes.max() < 64 and codes[-1] < 32 and _covers(rle):
            return rle
    elif (counts := numbers(runs.get("counts"), "an RLE")).min(initial=0) >= 0 and counts.sum() == height * width:
        return _as_text(
            coco_mask.frPyObjects({"size": [height, width], "counts": counts.astype(int).tolist()}, height, width)
        )
    raise Broken("has an RLE whose runs do not add up to its image")


def _covers(rle: Rle) -> bool:
    try:
        mask = decode(rle)
    except ValueError:
        return False
    # Merging joins runs that an encoder has left apart.
    return bool(encode(mask) in (rle, _as_text(coco_mask.merge([rle, rle]))))


def _as_text(rle: Any) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode()}
