"""ResNet-50 from TFRecord shards in ImageNet's usual layout, with mixed precision and a warmed-up learning rate.

hvdtrain run -np 4 examples/resnet50.py --train "imagenet/train-*" --validation "imagenet/validation-*"
"""

import argparse
import math

import keras
import tensorflow as tf

import hvdtrain

Example = tuple[tf.Tensor, tf.Tensor]

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--train", nargs="+", required=True, help="the shards, or a pattern for them")
parser.add_argument("--validation", nargs="+")
parser.add_argument("--classes", type=int, default=1001, help="ImageNet's shards number theirs from 1")
parser.add_argument("--image-size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=256, help="over all ranks")
parser.add_argument("--epochs", type=int, default=90)
parser.add_argument("--warmup-epochs", type=int, default=5)
parser.add_argument("--precision", default="mixed_float16", choices=["mixed_float16", "mixed_bfloat16", "float32"])
parser.add_argument("--local-batch-norm", action="store_true", help="quicker, but the result depends on the ranks")
parser.add_argument("--run-dir", default="runs/resnet50")
settings = parser.parse_args()


def parse(record: tf.Tensor) -> Example:
    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }
    found = tf.io.parse_single_example(record, features)
    return tf.io.decode_jpeg(found["image/encoded"], channels=3), found["image/class/label"]


def resized(image: tf.Tensor) -> tf.Tensor:
    # uint8 images take a quarter of float32's bytes on the way to the GPU.
    return tf.saturate_cast(tf.round(tf.image.resize(image, [settings.image_size] * 2)), tf.uint8)


def random_crop(example: Example, seed: tf.Tensor) -> Example:
    image, label = example
    crop_seed, flip_seed = tf.unstack(tf.random.split(seed))
    begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(image), tf.zeros([0, 0, 4]), crop_seed, 0.0, area_range=(0.08, 1), use_image_if_no_bounding_boxes=True
    )
    crop = tf.ensure_shape(tf.slice(image, begin, size), [None, None, 3])
    return tf.image.stateless_random_flip_left_right(resized(crop), flip_seed), label


def central_crop(record: tf.Tensor) -> Example:
    image, label = parse(record)
    side = tf.maximum(tf.reduce_min(tf.shape(image)[:2]) * 7 // 8, 1)
    return resized(tf.image.resize_with_crop_or_pad(image, side, side)), label


hvdtrain.init(seed=0, sync_batch_norm=not settings.local_batch_norm)
keras.config.set_dtype_policy(settings.precision)
train = hvdtrain.TFRecords(settings.train, parse, augment=random_crop)
validation = hvdtrain.TFRecords(settings.validation, central_crop) if settings.validation else None

images = keras.Input((settings.image_size, settings.image_size, 3), dtype="uint8")
features = keras.applications.ResNet50(include_top=False, weights=None, pooling="avg")
logits = keras.layers.Dense(settings.classes, dtype="float32")(features(keras.layers.Rescaling(1 / 64, -2)(images)))
model = keras.Model(images, logits)
# Each residual block starts as the identity (Goyal et al. 2017).
for layer in features.layers:
    if layer.name.endswith("_3_bn"):
        layer.gamma.assign(tf.zeros_like(layer.gamma))

# The rate grows with the global batch, whatever the number of ranks, and starts from zero (Goyal et al. 2017).
steps_per_epoch = math.ceil(len(train) / settings.batch_size)
warmup_steps = min(settings.warmup_epochs, settings.epochs - 1) * steps_per_epoch
rate = keras.optimizers.schedules.CosineDecay(
    0.0,
    decay_steps=settings.epochs * steps_per_epoch - warmup_steps,
    warmup_target=0.1 * settings.batch_size / 256,
    warmup_steps=warmup_steps,
)
# Keras's decay bypasses the momentum, so this is about the usual L2 penalty of 1e-4.
optimizer = keras.optimizers.SGD(rate, momentum=0.9, weight_decay=1e-3)
optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(hvdtrain.DistributedOptimizer(optimizer), loss, metrics=["accuracy"])

hvdtrain.fit(
    model,
    train,
    batch_size=settings.batch_size,
    epochs=settings.epochs,
    validation_data=validation,
    run_dir=settings.run_dir,
)
