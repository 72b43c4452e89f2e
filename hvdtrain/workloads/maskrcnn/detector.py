"""Finding objects in photos, each photo on one rank."""

import contextlib
import json
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import hvdtrain
from hvdtrain.files.locations import Location
from hvdtrain.workloads.chunked import compute_and_store
from hvdtrain.workloads.maskrcnn import box_head, canvas, results, rpn
from hvdtrain.workloads.maskrcnn.coco import Photo
from hvdtrain.workloads.maskrcnn.model import MaskRcnn
from hvdtrain.workloads.maskrcnn.results import Detection
from hvdtrain.workloads.maskrcnn.settings import TrainSettings

# Ranks wait for each other only after this many photos each.
_PHOTOS_PER_RANK = 32


class Detector(keras.Model):
    """Maps each photo to its detections as JSON. The masks are pasted here, so ranks share that work."""

    def __init__(self, network: MaskRcnn) -> None:
        super().__init__()
        self._network, self.model, self.built, self.jit_compile = network, network.model, True, False

    def predict_step(self, data: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.map_fn(self._detect, data, parallel_iterations=1, fn_output_signature=tf.TensorSpec([], tf.string))

    @tf.autograph.experimental.do_not_convert
    def _detect(self, photo: dict[str, tf.Tensor]) -> tf.Tensor:
        network, size = self._network, photo["size"]
        pyramid, scores = network.pyramid(photo["image"][None])
        proposed = rpn.propose(scores, size[None], network.settings.proposals // 2)
        proposals = proposed.boxes[0][proposed.is_used[0]]
        outputs = [output[:-1] for output in network.classify(pyramid, *_with_dummy_region(proposals))]
        found, scores, labels = box_head.detect(outputs, proposals, size)
        masks = tf.sigmoid(network.mask_logits(pyramid, *_with_dummy_region(found), tf.pad(labels, [[0, 1]]))[:-1])
        given = [found, scores, labels, masks, size, photo["original"]]
        return tf.reshape(
            tf.numpy_function(lambda *arrays: json.dumps(results.describe(*arrays)), given, tf.string), []
        )


def _with_dummy_region(regions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The regions plus a dummy, because ROIAlign needs at least one, and the image index (0) of each."""
    return tf.pad(regions, [[0, 1], [0, 0]]), tf.zeros(tf.shape(regions)[:1] + 1, tf.int32)


class _Canvases:
    def __init__(self, photos: list[Photo], settings: TrainSettings) -> None:
        self._photos, self._settings = photos, settings

    def __len__(self) -> int:
        return len(self._photos)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        photo = self._photos[index]
        return canvas.load(photo, self._settings) | {"original": np.array([photo.height, photo.width])}


def detect(
    photos: list[Photo],
    network: MaskRcnn,
    checkpoint: tuple[Location, int | None],
    on_result: Callable[[Photo, list[Detection]], object],
) -> int:
    """Call `on_result` on the chief for each photo, and return the step of the weights. Every rank must call."""
    step = hvdtrain.load_weights(network.model, checkpoint[0], step=checkpoint[1])
    detector, ranks = Detector(network), hvdtrain.init().size

    def compute(rows: range) -> np.ndarray:
        return hvdtrain.predict(detector, _Canvases(photos[rows.start : rows.stop], network.settings), batch_size=ranks)

    def store(rows: range, found: np.ndarray) -> None:
        for row, described in zip(rows, found, strict=True):
            on_result(photos[row], json.loads(described))

    compute_and_store(compute, contextlib.nullcontext(store), len(photos), ranks * _PHOTOS_PER_RANK)
    return step
