"""ROIAlign: the mean of 2x2 bilinear samples in each bin of a box."""

from collections.abc import Sequence

import tensorflow as tf

from hvdtrain.workloads.maskrcnn import boxes
from hvdtrain.workloads.maskrcnn.fpn import STRIDES

_SAMPLES = 2
_LEVELS = 4
# A box of this many of the finest anchors, 224 pixels in the published network, is read from the third level.
_CANONICAL = 7


def roi_align(maps: tf.Tensor, regions: tf.Tensor, owners: tf.Tensor, bins: int) -> tf.Tensor:
    """(regions, bins, bins, channels), for `regions` in the pixels of `maps[owners]`. There must be one or more."""
    return _pooled(_samples(maps, regions, owners, bins * _SAMPLES))


def from_pyramid(
    pyramid: Sequence[tf.Tensor], regions: tf.Tensor, owners: tf.Tensor, bins: int, anchor_size: int
) -> tf.Tensor:
    """As `roi_align`, for regions in the pixels of the image. Each is read from the level that suits its size."""
    relative = tf.sqrt(boxes.area(regions)) / (_CANONICAL * anchor_size)
    levels = tf.cast(
        tf.clip_by_value(tf.floor(2 + tf.math.log(relative + 1e-6) / tf.math.log(2.0)), 0, _LEVELS - 1), tf.int32
    )
    rows = tf.dynamic_partition(tf.range(tf.size(levels)), levels, _LEVELS)
    parts = [
        _samples(maps, tf.gather(regions, own) / stride, tf.gather(owners, own), bins * _SAMPLES)
        for maps, stride, own in zip(pyramid, STRIDES, rows, strict=False)
    ]
    return _pooled(tf.ensure_shape(tf.dynamic_stitch(rows, parts), [None, *parts[0].shape[1:]]))


def _samples(maps: tf.Tensor, regions: tf.Tensor, owners: tf.Tensor, count: int) -> tf.Tensor:
    # Up to a pixel beyond the outer centres a sample takes the edge's value, and further out zero.
    framed = tf.pad(maps, [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    inset = boxes.sides(regions) / (2 * count)
    # crop_and_resize counts from the centre of the first pixel to that of the last, and puts y first.
    span = tf.cast(tf.shape(framed)[1:3] - 1, tf.float32)
    first, last = ((corner + 0.5)[:, ::-1] / span for corner in (regions[:, :2] + inset, regions[:, 2:] - inset))
    return tf.image.crop_and_resize(framed, tf.stop_gradient(tf.concat([first, last], 1)), owners, [count, count])


def _pooled(samples: tf.Tensor) -> tf.Tensor:
    return tf.nn.avg_pool2d(samples, _SAMPLES, _SAMPLES, "VALID")
