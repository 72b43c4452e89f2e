"""The five losses of a batch. Nothing here differs from the code for one GPU."""

from typing import Any

import tensorflow as tf

import hvdtrain
from hvdtrain.workloads.maskrcnn import box_head, mask_head, rpn
from hvdtrain.workloads.maskrcnn.matching import Targets
from hvdtrain.workloads.maskrcnn.model import MaskRcnn

# The mask head takes a multiple of this many regions: never none, and few different numbers to tune kernels for.
_REGIONS = 8
_TARGET_TYPES = Targets(tf.int32, tf.int32, tf.bool, tf.bool, tf.float32)


def compute(network: MaskRcnn, batch: hvdtrain.Batch) -> dict[str, tf.Tensor]:
    data, rois = batch.data, network.settings.rois
    pyramid, scores = network.pyramid(data["image"])
    anchors_wanted, *of_regions = _targets(network, scores, batch)
    regions, wanted = tf.nest.map_structure(lambda rows: tf.reshape(rows, [-1, *rows.shape[2:]]), of_regions)
    owners = tf.range(tf.size(wanted.chosen)) // rois
    objects = tf.stack([owners, wanted.objects], 1)
    labels = tf.where(wanted.is_positive, tf.gather_nd(data["labels"], objects), 0)
    losses = rpn.losses(scores, anchors_wanted, batch)
    losses |= box_head.losses(network.classify(pyramid, regions, owners), labels, wanted, batch)

    count = (tf.maximum(tf.math.count_nonzero(labels, dtype=tf.int32) - 1, 0) // _REGIONS + 1) * _REGIONS
    rows = tf.argsort(tf.cast(~wanted.is_positive, tf.int32), stable=True)[:count]
    regions, objects, labels = (tf.gather(values, rows) for values in (regions, objects, labels))
    masks = mask_head.targets(regions, tf.gather_nd(data["boxes"], objects), tf.gather_nd(data["masks"], objects))
    logits = network.outline(pyramid, regions, objects[:, 0], labels)
    return losses | {"mask_loss": mask_head.loss(logits, masks, labels > 0, batch)}


def _targets(network: MaskRcnn, scores: rpn.Scores, batch: hvdtrain.Batch) -> Any:
    """For each image the anchors' targets, the regions, and their targets. All draws follow from the image's seed."""
    seeds, settings = batch.seeds, network.settings
    scores = scores._replace(logits=tf.stop_gradient(scores.logits), deltas=tf.stop_gradient(scores.deltas))

    def of_image(image: tf.Tensor) -> tuple[Targets, tf.Tensor, Targets]:
        example = {name: batch.data[name][image] for name in ("size", "boxes", "labels")}
        for_anchors, for_truth, for_proposals = tf.unstack(tf.random.split(seeds[image], 3))
        proposals, sources = rpn.propose(scores, image, example["size"], settings.proposals)
        # A proposal has the lot of its anchor, so that rounding, which reorders proposals, does not change the sample.
        lots = [
            tf.random.stateless_uniform(tf.shape(example["labels"]), for_truth),
            tf.gather(tf.random.stateless_uniform(tf.shape(scores.anchors)[:1], for_proposals), sources),
        ]
        regions, wanted = box_head.targets(proposals, tf.concat(lots, 0), example, settings.rois)
        return rpn.targets(scores.anchors, example, for_anchors), regions, wanted

    kinds = _TARGET_TYPES, tf.float32, _TARGET_TYPES
    found = tf.map_fn(of_image, tf.range(tf.shape(seeds)[0]), fn_output_signature=kinds)
    return tf.nest.map_structure(tf.stop_gradient, found)
