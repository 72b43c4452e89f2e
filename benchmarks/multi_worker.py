"""One worker of `MultiWorkerMirroredStrategy` on tf-keras, with the custom loop of TensorFlow's tutorial.

With the argument `pinned`, it also takes a share of the cores as an hvdtrain rank does.
"""

import json
import os
import sys
from typing import Any

import tensorflow as tf
import tf_keras as keras
from tensorflow.python.distribute.collective_all_reduce_strategy import (
    CollectiveAllReduceExtended,
    coordination_config_pb2,
)
from tensorflow.python.eager import context

from benchmarks import tf_peer
from benchmarks.turns import RANK, RANKS, Heat, Turns, pin_tensorflow
from hvdtrain.tools.bench.subjects import loss_from


def train(heat: Heat, turns: Turns, strategy: Any) -> None:
    with strategy.scope():
        model, optimizer = tf_peer.model_and_optimizer(heat)
    cross_entropy = loss_from(keras, reduction="none")

    def replica_step(inputs: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.nn.compute_average_loss(cross_entropy(labels, model(inputs, training=True)))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    step = tf.function(lambda batches: strategy.run(replica_step, args=next(batches)))
    batches = iter(strategy.distribute_datasets_from_function(lambda _: tf_peer.shard(heat)))
    tf_peer.take_turns(heat, turns, model, lambda: step(batches))


def main() -> None:
    if "pinned" in sys.argv:
        pin_tensorflow(tf)
    cluster = {"worker": os.environ["WORKERS"].split(",")}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": RANK}})
    # The strategy would take a worker that is suspended between its turns for dead.
    jobs, day = [coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=RANKS)], 86_400_000
    context.context().configure_coordination_service(
        "standalone", "/job:worker/replica:0/task:0", heartbeat_timeout_in_ms=day, coordinated_jobs=jobs
    )
    CollectiveAllReduceExtended._enable_check_health = False
    strategy, turns = tf.distribute.MultiWorkerMirroredStrategy(), Turns()
    for heat in turns.heats():
        train(heat, turns, strategy)


if __name__ == "__main__":
    main()
