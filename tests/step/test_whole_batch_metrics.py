"""Metrics that are no sums over examples, against plain Keras. The others must stay with the cheap sum."""

import functools
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, metrics, ops

import hvdtrain
from hvdtrain.step import whole_batch_metrics
from tests.harness import runs
from tests.harness.models import assert_all_close, assert_close, compiled, mlp, regression, seeded, sequences
from tests.harness.ranks import on, slow

X = regression()[0]
Y = np.random.default_rng(5).normal(size=(23, 2)).astype("float32")
WEIGHTS = np.random.default_rng(4).uniform(0, 3, 23).astype("float32")
# On three ranks, slices of 11 are unequal, and in the last batch only the first rank has an example.
BATCHES = [slice(0, 11), slice(11, 22), slice(22, 23)]
FIT = {"batch_size": 11, "epochs": 2, "shuffle": False, "verbose": 0}
MODES = {"eager": {"run_eagerly": True}, "graph": {"jit_compile": False}, "xla": {"jit_compile": True}}
LOOP_MODES = {"eager": {"eager": True}, "graph": {"jit_compile": False}, "xla": {"jit_compile": True}}


def runs_in(*default):
    """On 1, 2 and 3 ranks in each mode. The default run has the given pairs."""
    pairs = [(size, mode) for size in (1, 2, 3) for mode in MODES]
    cases = [pair if pair in default else slow(*pair) for pair in pairs]
    return pytest.mark.parametrize(("ranks", "mode"), cases, indirect=["ranks"])


def gathering(named):
    return {name for name, metric in named.items() if not all(map(whole_batch_metrics.is_summed, metric.variables))}


class OneState(metrics.Metric):
    """Its state begins at `start`, and each update makes it `rule(state, errors)`."""

    def __init__(self, name, rule, start=0.0):
        super().__init__(name=name)
        self.rule, self.start = rule, start
        self.state = self.add_variable((), keras.initializers.Constant(start))

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = ops.abs(y_true - y_pred)
        self.state.assign(self.rule(self.state, errors if sample_weight is None else errors * sample_weight[:, None]))

    def reset_state(self):
        self.state.assign(self.start)

    def result(self):
        return ops.convert_to_tensor(self.state)


def largest(name="largest"):
    return OneState(name, lambda state, errors: ops.maximum(state, ops.max(errors)))


class LargestOfEachOutput(metrics.Metric):
    """It is built by its first update, and holds a sum too."""

    def __init__(self):
        super().__init__(name="each")
        self.mean, self.largest = metrics.Mean(), None

    def update_state(self, y_true, y_pred, sample_weight=None):
        if self.largest is None:
            self.largest = self.add_variable(y_pred.shape[1:], "zeros")
        self.largest.assign(ops.maximum(self.largest, ops.max(ops.abs(y_true - y_pred), 0)))
        self.mean.update_state(y_pred)

    def result(self):
        return {"first": self.largest[0], "second": self.largest[1], "inner": self.mean.result()}


class Centred(metrics.Metric):
    """The metric in it is a sum, but what it is given depends on the whole batch."""

    def __init__(self):
        super().__init__(name="centred")
        self.inner = metrics.MeanAbsoluteError()

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.inner.update_state(y_true, y_pred - ops.mean(y_pred, 0), sample_weight)

    def result(self):
        return self.inner.result()


def batch_root(y, p):
    return ops.sqrt(ops.mean((y - p) ** 2))


def batch_mean(y, p):
    return ops.mean((y - p) ** 2)


def own_metrics():
    unweighted = [
        largest(),
        OneState("smallest", lambda state, errors: ops.minimum(state, ops.min(errors)), start=np.inf),
        OneState("moving", lambda state, errors: 0.9 * state + ops.sum(errors)),
        OneState("from_ten", lambda state, errors: state + ops.sum(errors), start=10.0),
        OneState("total", lambda state, errors: state + ops.sum(errors)),
        *(LargestOfEachOutput(), metrics.ConcordanceCorrelation(axis=0), batch_root, batch_mean, "mae"),
    ]
    return {"metrics": unweighted, "weighted_metrics": [largest("weighted"), Centred()]}


def fit_and_evaluate(fit, evaluate, **options):
    model = compiled(mlp(2), **own_metrics(), **options)
    history = fit(model, X, Y, sample_weight=WEIGHTS, **FIT).history
    return history, evaluate(model, X, Y, sample_weight=WEIGHTS, batch_size=8, return_dict=True, verbose=0)


@functools.cache
def in_plain_keras():
    return fit_and_evaluate(keras.Model.fit, keras.Model.evaluate, run_eagerly=True)


@runs_in((2, "graph"))
def test_fit_and_evaluate_give_the_one_process_values(ranks, mode):
    reply = ranks.observe(lambda world: fit_and_evaluate(hvdtrain.fit, hvdtrain.evaluate, **MODES[mode]))
    assert_all_close(reply.values, in_plain_keras())
    assert reply.warnings == []


@runs_in((1, "graph"), (2, "xla"))
def test_running_maximum_and_correlation_over_the_batch(ranks, mode):
    def score(evaluate, **options):
        model = keras.Sequential([keras.Input((1,)), layers.Identity()])
        model.compile(loss="mse", metrics=[largest(), metrics.PearsonCorrelation(axis=0)], **options)
        y = np.arange(8, dtype="float32")[:, None] ** 2 / 8
        return evaluate(model, y + np.tile([1, 5, 2, 3], 2)[:, None], y, batch_size=4, return_dict=True, verbose=0)

    found = ranks.run(lambda world: score(hvdtrain.evaluate, **MODES[mode]))
    assert found[0]["largest"] == 5
    assert_all_close(found, score(keras.Model.evaluate, run_eagerly=True))


# Keras's whole catalogue

OVER_THE_BATCH = {"PearsonCorrelation-0", "ConcordanceCorrelation-0", "CosineSimilarity-0", "Dice"}


def catalogue():
    """Each of Keras's metrics by name, and some with other arguments."""
    needed = {"num_classes": 4, "target_class_ids": [0, 2], "fn": keras.losses.huber}
    needed |= dict.fromkeys(["precision", "recall", "sensitivity", "specificity"], 0.5)
    named = {}
    for name, kind in vars(metrics).items():
        if inspect.isclass(kind) and kind is not metrics.Metric:
            required = [p.name for p in inspect.signature(kind).parameters.values() if p.default is p.empty]
            options = {key: needed[key] for key in required if key != "kwargs"} | ({"k": 2} if "TopK" in name else {})
            named[name] = kind(**options)
    for name in ("PearsonCorrelation", "ConcordanceCorrelation", "CosineSimilarity"):
        named[f"{name}-0"] = getattr(metrics, name)(axis=0)
    return named | {
        "AUC-labels": metrics.AUC(multi_label=True, num_thresholds=9),
        "Precision-top": metrics.Precision(top_k=1, class_id=3),
        "Dice": metrics.MeanMetricWrapper(keras.losses.Dice()),
        "Huber-sum": metrics.MeanMetricWrapper(keras.losses.Huber(reduction="sum")),
    }


def update_catalogue(named, labels, p, weights):
    """Each metric's states, which unlike some results are always finite."""
    one_hot = tf.one_hot(labels, 4)
    for name, metric in named.items():
        if name in ("Mean", "Sum"):
            metric.update_state(p, weights)
        elif name in ("IoU", "MeanIoU", "Accuracy"):
            metric.update_state(labels, tf.argmax(p, 1, tf.int32))
        elif name in (*OVER_THE_BATCH, "Huber-sum") or "IoU" in name:
            metric.update_state(one_hot + 0.3 * p**2 if "-0" in name else one_hot, p)
        else:
            metric.update_state(labels if "Sparse" in name else one_hot, p, weights)


def states_of(named):
    return {name: [variable.numpy() for variable in metric.variables] for name, metric in named.items()}


@runs_in((2, "eager"))
def test_every_metric_of_keras_is_exact_and_only_those_over_the_batch_gather(ranks, mode):
    rng = np.random.default_rng(6)
    # The last batch has two examples, as one has no correlation.
    data = rng.integers(4, size=13, dtype="int32"), rng.dirichlet([1] * 4, 13).astype("float32"), WEIGHTS[:13]

    def run(world):
        named = catalogue()
        loop = hvdtrain.Loop(data, state=named, batch_size=11, epochs=1, shuffle=False, verbose=0)
        step = loop.step(lambda batch: update_catalogue(named, *batch.data), **LOOP_MODES[mode])
        for batch in loop:
            step(batch)
        return states_of(named), gathering(named)

    expected = catalogue()
    assert len(expected) > 45
    for rows in BATCHES[:2]:
        update_catalogue(expected, *(tf.constant(part[rows]) for part in data))
    reply = ranks.observe(run)
    assert [gathered for _, gathered in reply.values] == [OVER_THE_BATCH] * ranks.size
    assert_all_close([states for states, _ in reply.values], states_of(expected))
    assert reply.warnings == []


def ignoring(label):
    def error(y, p):
        counts = ops.cast(y != label, "float32")
        return ops.sum(counts * ops.abs(ops.cast(y, "float32") - p[..., 0])) / ops.sum(counts)

    return error


def best_ten(y, p):
    return tf.gather(y[:, 0, 0], tf.math.top_k(p[:, 0, 0, 0], tf.minimum(10, tf.shape(y)[0])).indices)


@on(2)
def test_sums_over_large_outputs_do_not_gather_and_their_lookalikes_do(ranks):
    def run(world):
        functions = {
            "mean_of_batch": lambda y, p: ops.mean(ops.argmax(p, -1) == y),
            "cropped": lambda y, p: p[:, 8:-8, 8:-8, 0],
            "loss_object": keras.losses.SparseCategoricalCrossentropy(ignore_class=255),
            "rare_class": lambda y, p: ops.sum(p[..., 7] * ops.cast(y == 7, "float32")) / (1e-7 + ops.sum(p[..., 7])),
            "best_ten": best_ten,
        } | {f"ignoring{label}": ignoring(label) for label in (0, -100, 255)}
        named = {name: metrics.MeanMetricWrapper(function) for name, function in functions.items()}
        named |= {"iou": metrics.MeanIoU(21, sparse_y_pred=False), "accuracy": metrics.SparseCategoricalAccuracy()}
        data = np.ones((2, 24, 24), "int32"), np.full((2, 24, 24, 21), 0.5, "float32")
        loop = hvdtrain.Loop(data, state=named, steps=1, verbose=0)

        @loop.step(eager=True)
        def step(batch):
            for metric in named.values():
                metric.update_state(*batch.data)

        for batch in loop:
            step(batch)
        return gathering(named)

    assert ranks.run(run) == [{"rare_class", "best_ten", "ignoring0", "ignoring-100", "ignoring255"}] * 2


# Masks, padding and steps of the user's


class WorstToken(metrics.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        losses = keras.losses.sparse_categorical_crossentropy(y_true, y_pred)
        self.worst.assign(ops.maximum(self.worst, ops.max(ops.where(y_pred._keras_mask, losses, 0))))

    def result(self):
        return ops.convert_to_tensor(self.worst)


class Sentences:
    """Each rank pads its slice to its own longest sentence."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        tokens, labels = (part[index] for part in sequences())
        return tokens[tokens > 0], labels[tokens > 0]

    def collate(self, examples):
        return tuple(keras.utils.pad_sequences(part, padding="post") for part in zip(*examples, strict=True))


@runs_in()
def test_masks_and_logits_are_gathered_from_slices_of_different_lengths(ranks, mode):
    def tagger(**options):
        tokens = keras.Input((None,), dtype="int32")
        model = keras.Model(tokens, layers.Dense(3, "softmax")(layers.Embedding(12, 4, mask_zero=True)(tokens)))
        # Probabilities this small are clipped, unless the logits are there.
        model.set_weights([9 * weight for weight in seeded(model).get_weights()])
        return compiled(model, loss="sparse_categorical_crossentropy", metrics=[WorstToken()], **options)

    options = {"batch_size": 4, "verbose": 0, "return_dict": True}
    expected = tagger(run_eagerly=True).evaluate(*sequences(), **options)["worst"]
    assert expected > 17
    found = ranks.run(lambda world: hvdtrain.evaluate(tagger(**MODES[mode]), Sentences(), **options)["worst"])
    assert_all_close(found, expected)


class WorstBatch(metrics.Metric):
    def __init__(self):
        super().__init__(name="worst_batch")
        self.worst = self.add_variable((), "zeros")

    def update_state(self, loss):
        self.worst.assign(ops.maximum(self.worst, loss))

    def result(self):
        return ops.convert_to_tensor(self.worst)


class OwnStep(keras.Model):
    def compile(self, *args, **options):
        super().compile(*args, **options)
        self.largest, self.worst, self.mixed = largest(), WorstBatch(), metrics.MeanMetricWrapper(spread, "mixed")

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            p = self(x)
            loss = batch_mean(y, p)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.largest.update_state(y_pred=p, y_true=y)
        self.largest.update_state(
            hvdtrain.gather(y) if self.gathers else y, hvdtrain.gather(-p) if self.gathers else -p
        )
        self.mixed.update_state(y, p)
        self.mixed.update_state(y[:, 0], p[:, 0])
        logs = {"twice": 2 * self.largest.result(), "renamed": self.worst(loss), "mixed": self.mixed.result()}
        return logs | {"raw": loss}


def spread(y, p):
    """A sum over examples for matrices, and not for vectors."""
    return ops.std(y - p, axis=-1)


@runs_in()
def test_custom_step_updates_and_reads_them(ranks, mode):
    def train(fit, gathers, **options):
        model = compiled(mlp(2, cls=OwnStep), **options)
        model.gathers = gathers
        return fit(model, X, Y, **FIT).history

    reply = ranks.observe(lambda world: train(hvdtrain.fit, True, **MODES[mode]))
    assert_all_close(reply.values, train(keras.Model.fit, False, run_eagerly=True))
    assert reply.warnings == []


class Branching(OneState):
    def update_state(self, y_true, y_pred):
        error = tf.reduce_max(tf.abs(y_true - y_pred))
        if error > self.state:
            self.state.assign(error)


class Traced(OneState):
    @tf.function
    def update_state(self, y_true, y_pred):
        super().update_state(y_true, y_pred)


def loop_metrics():
    return {
        "branching": Branching("branching", None),
        "traced": Traced("traced", lambda state, errors: state + ops.std(errors)),
        "smallest": OneState("smallest", lambda state, errors: ops.minimum(state, ops.min(errors)), start=np.inf),
        "summed": OneState(
            "summed", lambda state, errors: state + keras.losses.Huber(reduction="sum")(errors, -errors)
        ),
    }


@runs_in((2, "graph"))
def test_loop_returns_running_values_and_records_those_of_each_step(ranks, mode, tmp_path):
    def update(named, x, y):
        return {name: metric(y, x[:, :2]) for name, metric in named.items()}

    def run(world, **options):
        named = loop_metrics()
        loop = hvdtrain.Loop((X, Y), state=named, batch_size=11, epochs=1, shuffle=False, verbose=0, **options)

        @loop.step(**LOOP_MODES[mode])
        def step(batch):
            return update(named, *batch.data)

        return [{name: float(value) for name, value in step(batch).items()} for batch in loop]

    def plain(named, rows):
        return {name: float(value) for name, value in update(named, tf.constant(X[rows]), tf.constant(Y[rows])).items()}

    before, after = ranks.run(run, run_dir=tmp_path, stop_at=1), ranks.run(run, run_dir=tmp_path)
    running = loop_metrics()
    expected = [plain(running, rows) for rows in BATCHES]
    assert_all_close([first + rest for first, rest in zip(before, after, strict=True)], expected)
    records = [{name: line[name] for name in running} for line in runs.lines(tmp_path)]
    assert_close(records, [plain(loop_metrics(), rows) for rows in BATCHES])


@pytest.mark.long
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_resumes_in_mid_epoch_on_another_number_of_ranks(job_of, tmp_path, steps_per_execution):
    def train(world, crash_after):
        model = compiled(mlp(2), **own_metrics(), steps_per_execution=steps_per_execution)
        options = FIT | {
            "run_dir": tmp_path,
            "checkpoint_every": steps_per_execution,
            "callbacks": [runs.Crash(crash_after)],
        }
        try:
            return hvdtrain.fit(model, X, Y, sample_weight=WEIGHTS, **options).history
        except InterruptedError:
            return None

    assert job_of(2).run(train, 1) == [None] * 2
    # A run that began again would crash too.
    assert_all_close(job_of(3).run(train, {1: 5, 2: 4}[steps_per_execution]), in_plain_keras()[0])


class Median(metrics.Metric):
    """It keeps every error, in a list or in a variable of TensorFlow's, and counts them in one of Keras's."""

    def __init__(self, in_list):
        super().__init__(name=f"median_{in_list}")
        self.errors = [] if in_list else tf.Variable(tf.zeros([0]), shape=[None], trainable=False)
        self.count = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = tf.reshape(y_true - y_pred, [-1])
        self.count.assign_add(tf.size(errors))
        if isinstance(self.errors, list):
            self.errors += errors.numpy().tolist()
        else:
            self.errors.assign(tf.concat([self.errors, errors], 0))

    def reset_state(self):
        super().reset_state()
        self.errors.clear() if isinstance(self.errors, list) else self.errors.assign(tf.zeros([0]))

    def result(self):
        return tf.constant(np.median(tf.convert_to_tensor(self.errors)), tf.float32)


@on(slow(3))
def test_state_outside_keras_variables_sees_each_example_once(ranks):
    def score(evaluate):
        kept = [Median(in_list=True), Median(in_list=False)]
        model = compiled(mlp(2), metrics=kept, run_eagerly=True)
        logs = evaluate(model, X, Y, batch_size=11, verbose=0, return_dict=True)
        return logs, [tf.convert_to_tensor(metric.errors).numpy() for metric in kept]

    assert_all_close(ranks.run(lambda world: score(hvdtrain.evaluate)), score(keras.Model.evaluate))


@on(2)
def test_update_in_a_branch_of_a_loop_sees_the_whole_batch(ranks):
    def run(world):
        metric = largest()
        loop = hvdtrain.Loop((X, Y), state={"metric": metric}, batch_size=11, epochs=1, shuffle=False, verbose=0)

        @loop.step
        def step(batch):
            x, y = batch.data
            tf.cond(x[0, 0] > 0, lambda: metric.update_state(y, x[:, :2]), lambda: None)

        for batch in loop:
            step(batch)
        return float(metric.result())

    reply = ranks.observe(run)
    assert_all_close(reply.values, max(np.abs(Y - X[:, :2])[rows].max() for rows in BATCHES if X[rows][0, 0] > 0))
    assert reply.warnings == []
