"""Finding the optimizers of a model, and those that an optimizer wraps."""

from collections.abc import Iterator

import keras


def parts_of(optimizer: keras.Optimizer) -> Iterator[keras.Optimizer]:
    """An optimizer and those inside it, outermost first."""
    yield optimizer
    inner = getattr(optimizer, "inner_optimizer", None)
    for part in getattr(optimizer, "optimizers", []) if inner is None else [inner]:
        yield from parts_of(part)


def is_wrapper(optimizer: keras.Optimizer) -> bool:
    """Whether it leaves the update to the optimizers inside it."""
    return hasattr(optimizer, "inner_optimizer") or hasattr(optimizer, "optimizers")


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The compiled optimizer, and those that a model with its own `train_step` holds as attributes."""
    held = [getattr(model, "optimizer", None)]
    for value in vars(model).values():
        held += value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return list({id(o): o for o in held if isinstance(o, keras.Optimizer)}.values())
