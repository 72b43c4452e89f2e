"""The changes to Keras that last for the life of the process. docs/internals.md lists them."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from hvdtrain.parallel import crossing, randomness
from hvdtrain.parallel.optimizer import DistributedOptimizer, distributor_of, optimizers_of, parts_of
from hvdtrain.parallel.patching import replaced
from hvdtrain.runtime import notices, world

_XLA_REQUEST = "_hvdtrain_jit_compile"


@functools.cache
def install() -> None:
    wrap(keras.Model, "compile", _compile)
    wrap(keras.Model, "make_train_function", _make_train_function)
    wrap(keras.Model, "make_test_function", _make_other_function)
    wrap(keras.Model, "make_predict_function", _make_other_function)
    wrap(keras.random.SeedGenerator, "next", randomness.next_seed)


def wrap(cls: type, name: str, hook: Callable[..., Any]) -> None:
    """Have calls of a method go to `hook`, which is given the plain method first."""
    # On the class that defines it: Keras tells a custom `compile` by comparing with that one's.
    owner = next(ancestor for ancestor in cls.__mro__ if name in vars(ancestor))
    plain = getattr(owner, name)

    @functools.wraps(plain)
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(plain, *args, **kwargs)

    setattr(owner, name, method)


def _compile(plain: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    plain(model, *args, **kwargs)
    # Keras keeps only what "auto" came to, not whether the user chose.
    arguments = inspect.signature(plain).bind(model, *args, **kwargs).arguments
    vars(model)[_XLA_REQUEST] = arguments.get("jit_compile", "auto")
    adopt_optimizers(model)


def adopt_optimizers(model: Any) -> bool:
    """Move the averaging to the outermost optimizer, such as the loss scaler that `compile` adds.

    Returns whether the model has a distributed optimizer.
    """
    distributed = [o for o in optimizers_of(model) if any(map(distributor_of, parts_of(o)))]
    for optimizer in distributed:
        distributor = distributor_of(DistributedOptimizer(optimizer))
        assert distributor is not None
        distributor.may_compile = bool(vars(model).get(_XLA_REQUEST, "auto"))
    return bool(distributed)


def warn_if_xla_was_asked(model: Any, reason: str) -> None:
    if model.jit_compile and vars(model).get(_XLA_REQUEST) != "auto":
        notices.warn_once(f"jit_compile=True is switched off for training, because {reason}", about=model)


def _make_train_function(plain: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not adopt_optimizers(model) or world.current().size == 1:
        return plain(model, *args, **kwargs)
    warn_if_xla_was_asked(model, "gradients cannot cross ranks inside XLA; hvdtrain.fit compiles around them")
    with replaced(model, "_jit_compile", False):
        return plain(model, *args, **kwargs)


def _make_other_function(plain: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not crossing.has_gathered():
        return plain(model, *args, **kwargs)
    with replaced(model, "_jit_compile", False):
        return plain(model, *args, **kwargs)
