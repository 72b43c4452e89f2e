"""One worker of `MultiWorkerMirroredStrategy` on tf-keras, with the custom loop of TensorFlow's tutorial.

With the argument `pinned`, it also takes a share of the cores as an hvdtrain rank does.
"""

import json
import os
import sys

import tensorflow as tf
import tf_keras as keras
from tensorflow.python.distribute.collective_all_reduce_strategy import (
    CollectiveAllReduceExtended,
    coordination_config_pb2,
)
from tensorflow.python.eager import context

from benchmarks import tf_peer
from benchmarks.trials import RANK, RANKS, Case, TrialTimer, pin_tensorflow
from hvdtrain.tools.bench.models import loss_from


def train(case: Case, timer: TrialTimer, strategy: tf.distribute.Strategy) -> None:
    with strategy.scope():
        model, optimizer = tf_peer.model_and_optimizer(case)
    cross_entropy = loss_from(keras, reduction="none")

    def replica_step(inputs: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = cross_entropy(labels, model(inputs, training=True))
            # A language model has a loss for each token of an example.
            loss = tf.nn.compute_average_loss(tf.reduce_mean(losses, list(range(1, losses.shape.rank))))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    step = tf.function(lambda batches: strategy.run(replica_step, args=next(batches)))
    batches = iter(strategy.distribute_datasets_from_function(lambda _: tf_peer.shard(case)))
    tf_peer.run_trials(case, timer, model, lambda: step(batches))


def main() -> None:
    if "pinned" in sys.argv:
        pin_tensorflow(tf)
    cluster = {"worker": os.environ["WORKERS"].split(",")}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": RANK}})
    # Without these settings, the strategy would declare a worker dead while it is suspended between trials.
    jobs, day = [coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=RANKS)], 86_400_000
    context.context().configure_coordination_service(
        "standalone", "/job:worker/replica:0/task:0", heartbeat_timeout_in_ms=day, coordinated_jobs=jobs
    )
    CollectiveAllReduceExtended._enable_check_health = False
    strategy, timer = tf.distribute.MultiWorkerMirroredStrategy(), TrialTimer()
    for case in timer.cases():
        train(case, timer, strategy)


if __name__ == "__main__":
    main()
