"""Drawing what a trained network finds in the user's images."""

from collections import Counter

import hvdtrain
from hvdtrain.files import outputs
from hvdtrain.workloads import images
from hvdtrain.workloads.maskrcnn import data, detector, picture
from hvdtrain.workloads.maskrcnn.coco import Photo
from hvdtrain.workloads.maskrcnn.model import MaskRcnn
from hvdtrain.workloads.maskrcnn.results import Detection
from hvdtrain.workloads.maskrcnn.settings import PredictSettings


def predict(settings: PredictSettings) -> None:
    trained, classes = hvdtrain.on_chief(data.trained_with, settings.run_dir)
    photos, names = hvdtrain.on_chief(data.to_predict, settings), classes.category_names

    def draw(photo: Photo, detections: list[Detection]) -> None:
        kept = [one for one in detections if one["score"] >= settings.min_score]
        with outputs.writing(output := settings.folder / str(photo.id), "--output") as partial:
            image = images.decode(photo.path, pixel_range=photo.pixel_range)
            picture.draw(image, kept, names).save(partial, "JPEG", quality=90)
        counts = Counter(names[one["label"] - 1] for one in kept)
        print(f"{output}: {', '.join(f'{count} {name}' for name, count in counts.items()) or 'nothing'}", flush=True)

    detector.detect(photos, MaskRcnn(trained, len(names)), (settings.run_dir, settings.checkpoint), draw)
