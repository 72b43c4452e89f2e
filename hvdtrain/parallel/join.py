"""`init`: start the runtime, then connect Keras to it."""

from hvdtrain.parallel import startup
from hvdtrain.runtime import differences
from hvdtrain.runtime.world import World


def init(
    seed: int | None = None,
    *,
    strict: bool | None = None,
    self_check: bool | None = None,
    sync_batch_norm: bool | None = None,
) -> World:
    """Join the job, take this rank's GPU or share of the cores, and seed every generator.

    Every rank must call, before it makes a tensor or a model. A second call returns the same world.

    Args:
        seed: Seeds Python, NumPy, Keras, shuffling and random layers. Without one, rank 0 draws it,
            and a resumed run takes its checkpoint's.
        strict: Raise an `InputError` where the result would differ from that of one process. With False, the job
            warns and goes on. By default it is on, unless `HVDTRAIN_STRICT` is 0.
        self_check: Before a step first runs, try it on a few examples, both split over the ranks and whole, and
            compare the results. By default it is on, unless `HVDTRAIN_SELF_CHECK` is 0.
        sync_batch_norm: Take batch norm's statistics over the global batch, as one process does. With False, each
            rank uses those of its slice, which is quicker. By default it is on, unless `HVDTRAIN_SYNC_BATCH_NORM` is 0.
    """
    world = startup.start(seed)
    differences.choose(strict=strict, self_check=self_check, sync_batch_norm=sync_batch_norm)
    # This imports TensorFlow, which must wait until the runtime has made its settings.
    from hvdtrain.parallel import keras_hooks

    keras_hooks.install()
    return world
