"""Names and signatures, against the source of the installed Horovod."""

import ast
import enum
import importlib.util
import inspect
import os
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import hvdtrain.compat as hvd
from hvdtrain import InputError
from tests.harness import processes
from tests.harness.ranks import on

HOROVOD = Path(importlib.util.find_spec("horovod").origin).parent
FACADES = ["tensorflow/__init__.py", "tensorflow/keras/__init__.py", "keras/__init__.py"]
REQUIRED = inspect.Parameter.empty


def top_level(file):
    pending = list(ast.parse((HOROVOD / file).read_text()).body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If):
            pending += node.body
        else:
            yield node


def exported(file):
    for node in top_level(file):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("horovod") and "util" not in node.module:
            yield from (alias.name for alias in node.names)


def parameters(function):
    defaults = [
        eval(ast.unparse(default), {name: getattr(hvd, name) for name in hvd.__all__ if name != "callbacks"})
        for default in function.args.defaults
    ]
    names = [argument.arg for argument in function.args.args if argument.arg != "self"]
    return list(zip(names, [REQUIRED] * (len(names) - len(defaults)) + defaults, strict=True))


def theirs(file):
    """The parameters and defaults of each function and constructor that we have too."""
    found = {}
    for node in top_level(file):
        if getattr(node, "name", None) in [*hvd.__all__, *hvd.callbacks.__all__, "HorovodBasics"]:
            for member in node.body if isinstance(node, ast.ClassDef) else [node]:
                name = getattr(member, "name", None)
                if isinstance(member, ast.FunctionDef) and (name in hvd.__all__ or name == "__init__"):
                    found[node.name if name == "__init__" else name] = parameters(member)
    found.pop("HorovodBasics", None)
    return found


def ours(name):
    signature = inspect.signature(getattr(hvd.callbacks if name in hvd.callbacks.__all__ else hvd, name))
    return [(p.name, p.default) for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]


def test_every_name_of_horovod_is_here_or_refused_with_an_alternative():
    names = {name for file in FACADES for name in exported(file) if not name.startswith("_")}
    assert len(names) > 60
    assert set(hvd.__all__) <= names | {"run"}
    for module in (hvd, hvd.keras):
        assert all(getattr(module, name) is not None for name in hvd.__all__)
        for name in names - set(hvd.__all__) | {"spark", "ray"}:
            with pytest.raises(InputError, match=rf"does not support Horovod's {name}; \w+"):
                getattr(module, name)
        assert not hasattr(module, "no_such_name")
    assert set(hvd.callbacks.__all__) == set(exported("tensorflow/keras/callbacks.py")) - {"callbacks"}


def test_signatures_are_those_of_horovod_tensorflow():
    files = ["__init__", "functions", "mpi_ops", "sync_batch_norm", "keras/callbacks"]
    expected = {name: found for file in files for name, found in theirs(f"tensorflow/{file}.py").items()}
    expected |= theirs("common/basics.py") | theirs("common/process_sets.py")
    expected |= {name: theirs(FACADES[2])[name] for name in ("load_model", "PartialDistributedOptimizer")}
    assert {name: ours(name) for name in expected} == expected
    functions = {name for name in hvd.__all__ if inspect.isfunction(getattr(hvd, name))}
    assert functions | set(hvd.callbacks.__all__) <= {*expected, "run"}


@pytest.mark.parametrize("file", [*FACADES[1:], "keras/callbacks.py"])
def test_keywords_of_the_keras_modules_have_the_same_defaults(file):
    expected = theirs(file)
    assert len(expected) >= 5
    for name, found in expected.items():
        for keyword, default in found:
            # `horovod.keras` spells the same default as average=True.
            assert dict(ours(name))[keyword.replace("value", "tensor")] == (None if keyword == "average" else default)


def test_operations_have_horovods_numbers():
    from horovod.tensorflow import mpi_ops

    names = [name for name in hvd.__all__ if isinstance(getattr(hvd, name), enum.Enum)]
    assert len(names) == 6
    assert [getattr(hvd, name) for name in names] == [getattr(mpi_ops, name) for name in names]


def test_importing_leaves_tensorflow_for_init():
    source = "import sys, hvdtrain.compat as h; h.init, h.rank, h.Sum, h.Compression, h.keras.init, h.mpi_built"
    source += ", h.ProcessSet([0]), h.global_process_set"
    assert "tensorflow" not in processes.succeed([sys.executable, "-c", f"{source}; print(*sys.modules)"]).stdout


def test_built_queries_answer_before_init_and_rank_queries_do_not(monkeypatch):
    # They make the settings that `init` would, which other tests must not inherit.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert (hvd.mpi_built(), hvd.gloo_built(), hvd.rocm_built(), hvd.is_initialized()) == (True, False, False, False)
    for call in (hvd.rank, hvd.cross_size, lambda: hvd.allreduce(1.0), lambda: hvd.broadcast_object(1)):
        with pytest.raises(ValueError, match=r"call hvd.init\(\) first"):
            call()


def sgd(**options):
    return keras.optimizers.SGD(**options)


def in_a_graph():
    with tf.Graph().as_default():
        hvd.allreduce(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hvd.init(process_sets="static"), "give a list of hvd.ProcessSet"),
        (lambda: hvd.init(process_sets=[[0]]), "not a process set"),
        (lambda: hvd.ProcessSet([0, 0]), "give distinct ranks"),
        (lambda: hvd.ProcessSet([]), "give distinct ranks"),
        (lambda: hvd.allgather([1], process_set=object()), "not a process set"),
        (lambda: hvd.reducescatter([1.0], op=hvd.Max), "op=hvd.Max in reducescatter; use hvd.allreduce"),
        (lambda: hvd.allreduce(1.0, prescale_factor="2"), "give a Python number"),
        (lambda: hvd.broadcast_([tf.ones(1)], 0), "use hvd.broadcast for a tensor"),
        (lambda: hvd.allreduce(1.0, op="mean"), "op 'mean' is unknown"),
        (lambda: hvd.allreduce(1.0, average=True, op=hvd.Sum), "pass only op"),
        (lambda: hvd.allreduce(1.0, compression="fp16"), "pass hvd.Compression.none"),
        (lambda: hvd.allreduce(1.0, device_dense="/gpu:1"), "device_dense='/gpu:1'; leave it out"),
        (in_a_graph, "sessions; run eagerly or in tf.function"),
        (lambda: hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer()), "pass one of keras.optimizers"),
        (lambda: hvd.DistributedOptimizer("adam"), "not a Keras 3 optimizer"),
        (lambda: hvd.DistributedOptimizer(sgd(), op=hvd.Adasum, process_set=hvd.ProcessSet([0])), "use all ranks"),
        (lambda: hvd.DistributedOptimizer(sgd(), op=hvd.Max), "pass hvd.Average, hvd.Sum or hvd.Adasum"),
        (lambda: hvd.DistributedOptimizer(sgd(), groups=-2), "give a number of groups"),
        (lambda: hvd.DistributedOptimizer(sgd(), compression=object), "pass hvd.Compression.none"),
        (lambda: hvd.DistributedOptimizer(sgd(), backward_passes_per_step=0), "1 or more"),
        (lambda: hvd.DistributedOptimizer(sgd(), gradient_predivide_factor=0), "above 0"),
        (lambda: hvd.DistributedOptimizer(sgd(), op=hvd.Sum, gradient_predivide_factor=2), "drop it"),
        (lambda: hvd.DistributedOptimizer(sgd(gradient_accumulation_steps=2), backward_passes_per_step=2), "keep one"),
        (lambda: hvd.DistributedOptimizer(sgd(), None, "", "", hvd.Compression.none, False, 1, 0, 2), "by keyword"),
        (lambda: hvd.DistributedOptimizer(sgd()).register_local_var(None), "pass one variable"),
        (lambda: hvd.PartialDistributedOptimizer(sgd(), local_layers=["dense"]), "give a Keras layer"),
        (lambda: hvd.PartialDistributedOptimizer(sgd(), local_layers=keras.layers.Dense(1)), "has no weights yet"),
        (lambda: hvd.DistributedGradientTape(None), "pass a tf.GradientTape"),
        (lambda: hvd.DistributedGradientTape(tf.GradientTape(), num_groups="1"), "give a number of groups"),
        (lambda: hvd.SyncBatchNormalization(fused=True), "fused=True; leave it out"),
        (lambda: hvd.load_model("model.keras", legacy_opts=True), "legacy_opts; leave it out"),
        (lambda: hvd.callbacks.BestModelCheckpoint("loss", 0, "min"), "pass mode by keyword"),
        (lambda: hvd.callbacks.LearningRateScheduleCallback(None, 0.5), "initial_lr is None"),
    ],
)
def test_unsupported_argument_is_refused_with_its_fix(call, message):
    with pytest.raises(InputError, match=message):
        call()


@on(2)
def test_queries_describe_the_job(ranks):
    def ask(world):
        hvd.init(comm=world.comm)
        with pytest.raises(InputError, match="give comm to the first call of init"):
            hvd.init(comm=[0])
        hvd.shutdown()
        assert not hvd.is_initialized()
        hvd.init([0, 1])
        assert hvd.is_initialized() and hvd.mpi_enabled() and hvd.mpi_threads_supported() and hvd.is_homogeneous()
        assert not hvd.gloo_enabled()
        numbers = [hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()]
        assert [int(op()) for op in (hvd.rank_op, hvd.size_op, hvd.local_rank_op, hvd.local_size_op)] == numbers
        return [*numbers, hvd.cross_rank(), hvd.cross_size(), hvd.global_process_set.ranks]

    assert ranks.run(ask) == [[rank, 2, rank, 2, 0, 1, [0, 1]] for rank in range(2)]
