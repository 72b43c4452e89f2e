"""A model with a `fit`, `evaluate` or `predict` of its own, which hvdtrain's does not run."""

import keras
import pytest

import hvdtrain
from tests.harness.models import compiled, mlp, regression
from tests.harness.ranks import on


@on(2)
@pytest.mark.parametrize(
    ("method", "caller"), [("fit", "fit"), ("evaluate", "fit"), ("evaluate", "evaluate"), ("predict", "predict")]
)
def test_override_that_is_left_out_gets_one_warning_or_is_refused_if_strict(ranks, method, caller):
    def call(world, strict):
        hvdtrain.init(strict=strict, self_check=False)
        parent = type("Scaled", (keras.Model,), {method: lambda self, x: None})
        model = compiled(mlp(cls=type("Child", (parent,), {})), run_eagerly=True)
        options = {"validation_split": 0.5} if caller == "fit" else {}
        for _ in range(2):
            getattr(hvdtrain, caller)(model, *regression()[: 1 if caller == "predict" else 2], verbose=0, **options)

    (warning,) = ranks.observe(call, strict=False).warnings
    assert f": Scaled overrides {method}, and hvdtrain.{caller} does not run that code; " in warning
    assert ranks.error(call, strict=True).startswith(f"InputError: {warning}. To accept the difference, ")


@on(2)
def test_override_that_calls_hvdtrain_itself_gets_no_warning(ranks):
    def predict(world):
        class Doubled(keras.Model):
            def predict(self, x):
                return hvdtrain.predict(self, 2 * x, verbose=0)

        return mlp(cls=Doubled).predict(regression()[0]).shape

    reply = ranks.observe(predict)
    assert (reply.values, reply.warnings) == ([(23, 1)] * 2, [])
