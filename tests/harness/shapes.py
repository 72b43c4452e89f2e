"""A made-up data set in COCO's layout: coloured rectangles and triangles."""

import json

import numpy as np
from PIL import Image, ImageDraw

SIZES = [(60, 80), (66, 80), (60, 78), (90, 50), (64, 80)]
EMPTY = 2


def write(folder, change=lambda stored: None, sizes=SIZES):
    """The third image has no object. `change` may alter the annotations before they are saved."""
    rng, images, annotations = np.random.default_rng(0), [], []
    (folder / "train2017").mkdir(parents=True)
    (folder / "annotations").mkdir()
    for index, (height, width) in enumerate(sizes):
        picture = Image.fromarray(rng.integers(90, 130, (height, width, 3), "uint8"))
        for _ in range(0 if index == EMPTY else 1 + index % 3):
            (x, y), (w, h), category = (
                rng.integers(2, 20, 2).tolist(),
                rng.integers(12, 28, 2).tolist(),
                int(rng.choice([3, 17])),
            )
            polygon = [x, y, x + w, y + h, x, y + h] if category == 3 else [x, y, x + w, y, x + w, y + h, x, y + h]
            ImageDraw.Draw(picture).polygon(polygon, "red" if category == 3 else "blue")
            entry = {"id": len(annotations), "image_id": 10 * index, "category_id": category, "iscrowd": 0}
            annotations.append(entry | {"bbox": [x, y, w, h], "segmentation": [polygon]})
        picture.save(folder / f"train2017/{index}.png")
        images.append({"id": 10 * index, "file_name": f"{index}.png", "height": height, "width": width})
    categories = [{"id": 17, "name": "rectangle"}, {"id": 3, "name": "triangle"}]
    change(stored := {"images": images, "annotations": annotations, "categories": categories})
    (folder / "annotations/instances_train2017.json").write_text(json.dumps(stored))
    return folder
