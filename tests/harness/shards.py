"""TFRecord shards, written by TensorFlow."""

import tensorflow as tf


def write(folder, records, lengths):
    """Shards `train-0`, `train-1` and so on, of these numbers of records."""
    folder.mkdir(exist_ok=True)
    remaining = iter(records)
    for number, length in enumerate(lengths):
        with tf.io.TFRecordWriter(str(folder / f"train-{number}")) as writer:
            for _ in range(length):
                writer.write(next(remaining))
    return folder / "train-*"


def example(features):
    def feature(value):
        if isinstance(value, bytes):
            return {"bytes_list": {"value": [value]}}
        return {"int64_list": {"value": [value]}} if isinstance(value, int) else {"float_list": {"value": value}}

    return tf.train.Example(features={"feature": {k: feature(v) for k, v in features.items()}}).SerializeToString()
