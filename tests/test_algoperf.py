"""AlgoPerf's contract, on a small workload that is called as its harness calls one."""

import collections
import enum
import itertools
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from helpers import assert_close
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import metaopt
from metaopt import MetaoptError, baselines
from metaopt.algoperf import submission
from metaopt.learned import resolve

Mode = enum.Enum("Mode", "TRAIN EVAL")
Type = enum.Enum(
    "Type",
    "WEIGHT BIAS CONV_WEIGHT BATCH_NORM_SCALE EMBEDDING ATTENTION_Q ATTENTION_OUT ATTENTION_BIAS",
)
KEY = jax.random.PRNGKey(0)


@pytest.fixture(autouse=True)
def harness_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "algoperf.spec", types.SimpleNamespace(ForwardPassMode=Mode))


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, is_training, dropout_rate):
        x = nn.Dense(6, use_bias=False)(x)
        x = nn.BatchNorm(not is_training, momentum=0.5, use_bias=False)(x)
        return nn.Dense(3)(nn.Dropout(dropout_rate, deterministic=not is_training)(jnp.tanh(x)))


class Workload:
    step_hint, num_train_examples = 20, 40
    traces = 0

    def __init__(self):
        rng, self.logged = np.random.default_rng(0), []
        self.metrics_logger = types.SimpleNamespace(
            append_scalar_metrics=lambda metrics, step: self.logged.append((step, metrics))
        )
        self.model_params_types = {
            "dense_0": {"kernel": Type.WEIGHT},
            "batchnorm_0": {"scale": Type.BATCH_NORM_SCALE},
            "dense_1": {"kernel": Type.WEIGHT, "bias": Type.BIAS},
        }
        self.batch = {
            "inputs": np.float32(rng.normal(size=(8, 4))),
            "targets": rng.integers(3, size=8),
            "weights": np.float32([1, 1, 1, 1, 1, 0, 0, 0]),
        }

    def is_output_params(self, key):
        return key == "Dense_1"

    def init_model_fn(self, rng):
        variables = Model().init(rng, self.batch["inputs"], False, 0.0)
        return variables.pop("params"), variables

    def model_fn(self, params, batch, state, mode, rng, update_batch_norm, dropout_rate=0.1):
        self.traces += 1
        return Model().apply(
            {"params": params, **state},
            batch["inputs"],
            mode is Mode.TRAIN,
            dropout_rate,
            rngs={"dropout": rng},
            mutable=["batch_stats"] if update_batch_norm else [],
        )

    def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        targets = optax.smooth_labels(jax.nn.one_hot(label_batch, 3), label_smoothing)
        losses = optax.softmax_cross_entropy(logits_batch, targets) * mask_batch
        return {"summed": losses.sum(), "n_valid_examples": mask_batch.sum()}


def trial(**values):
    return collections.namedtuple("Hyperparameters", values)(**values) if values else None


def harness(functions, hyperparameters=None, workload=None, checkpoint_at=None):
    """Four steps with an evaluation after every second. Returns what the last one was given."""
    workload = workload or Workload()
    split = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec("batch"))
    queue = itertools.repeat(jax.device_put(workload.batch, split))

    def start():
        params, model_state = workload.init_model_fn(KEY)
        state = functions.init_optimizer_state(workload, params, model_state, hyperparameters, KEY)
        return state, params, model_state

    state, params, model_state = start()
    for step in range(4):
        rng = jax.random.fold_in(KEY, step)
        if step == checkpoint_at:
            stored = serialization.to_bytes((state[0], params, model_state))
            (arrays, kept), *fresh = start()
            arrays, params, model_state = serialization.from_bytes((arrays, *fresh), stored)
            state = arrays, kept
        batch = functions.data_selection(
            workload, queue, state, params, model_state, hyperparameters, step, rng
        )
        calls = [(functions.update_params, {"batch": batch, "train_state": {}})]
        for function, extra in calls + [(functions.prepare_for_eval, {})] * (step % 2):
            state, params, model_state = function(
                workload=workload,
                current_param_container=params,
                current_params_types=workload.model_params_types,
                model_state=model_state,
                hyperparameters=hyperparameters,
                loss_type=None,
                optimizer_state=state,
                eval_results=[],
                global_step=step,
                rng=rng,
                **extra,
            )
    assert all(leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves((state[0], params)))
    return params, model_state


def on_one_device(opt, num_steps=20, label_smoothing=0.0, dropout_rate=0.1):
    workload = Workload()
    batch = workload.batch

    @jax.jit
    def step(state, rng):
        def loss_fn(params):
            logits, new = workload.model_fn(
                params, batch, state.model_state, Mode.TRAIN, rng, True, dropout_rate
            )
            losses = workload.loss_fn(batch["targets"], logits, batch["weights"], label_smoothing)
            return losses["summed"] / 5, new

        (loss, new), grad = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
        return opt.update(state, grad, loss, new, grad_fn=jax.grad(lambda p: loss_fn(p)[0]))

    layout = metaopt.Layout(outputs_first=False, heads=["Dense_1"])
    state = opt.init(*workload.init_model_fn(KEY), num_steps=num_steps, layout=layout)
    for index in range(4):
        state = step(state, jax.random.fold_in(KEY, index))
    return opt.get_eval_params(state), state.model_state


def test_a_trials_hyperparameters_reach_the_step_and_the_optimizer():
    step, workload = {"label_smoothing": 0.2, "dropout_rate": 0.3}, Workload()
    values = trial(learning_rate=0.5, one_minus_momentum=0.25, grad_clip=0.1, **step)
    functions = submission("heavy_ball:weight_decay=0.01", step_hint_factor=0.5)
    opt = baselines.ClipByGlobalNorm(baselines.HeavyBall(0.5, 0.75, 0.01), 0.1)
    assert_close(harness(functions, values, workload), on_one_device(opt, 10, **step))
    assert [(step, list(metrics)) for step, metrics in workload.logged] == [(0, ["loss"])]
    assert workload.traces == 1  # the harness's clock runs while a step compiles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "values", "make"),
    [
        ("nn_adam", None, lambda: resolve.optimizer("nn_adam").build()),
        ("sam:learning_rate=0.1,rho=0.5", None, lambda: baselines.SAM(0.1, rho=0.5)),
        (
            "muon",
            trial(learning_rate=0.1),
            lambda: baselines.get("muon", learning_rate=0.1, schedule="warmup_linear"),
        ),
        (lambda h: baselines.SGD(h.rate), trial(rate=0.3), lambda: baselines.SGD(0.3)),
    ],
    ids=["learned", "sam", "scheduled", "function"],
)
def test_steps_equal_those_on_one_device(source, values, make):
    assert_close(harness(submission(source), values), on_one_device(make()), 1e-4, 1e-5)


@pytest.mark.slow
def test_averaged_weights_are_evaluated_and_a_checkpoint_continues():
    opt = baselines.EMA(baselines.SGDM(0.3), 0.5)
    (params, model_state), workload = harness(submission(opt), checkpoint_at=2), Workload()
    assert_close(params, on_one_device(opt)[0])
    first = workload.init_model_fn(KEY)[1]  # the fourth step took the statistics at the average
    assert_close(
        model_state, workload.model_fn(params, workload.batch, first, Mode.TRAIN, KEY, True)[1]
    )


def test_the_optimizer_is_told_the_epochs():
    class Listening(metaopt.base.Optimizer):
        def rule(self, num_steps):
            return optax.GradientTransformation(lambda _: jnp.array(self.facts), None)

    functions, workload = submission(Listening(), step_hint_factor=0.5), Workload()
    assert functions.get_batch_size("finewebedu_lm") == 64
    arrays, _ = functions.init_optimizer_state(workload, *workload.init_model_fn(KEY), None, KEY)
    assert [10 * 64 / 40, 0] in [array.tolist() for array in arrays.values()]


def test_parameter_types_give_the_layout():
    tensors = {
        "Dense_1/kernel": ((4, 3), Type.WEIGHT, "head", "io"),
        "Block/Dense_1/kernel": ((4, 3), Type.WEIGHT, "matrix", "io"),
        "Block/a/kernel": ((4, 8, 2), Type.ATTENTION_Q, "matrix", "ioo"),
        "Block/a/shift": ((8, 2), Type.ATTENTION_BIAS, "vector", "oo"),
        "Block/b/kernel": ((8, 2, 4), Type.ATTENTION_OUT, "matrix", "iio"),
        "Block/c/kernel": ((5, 1, 4), Type.CONV_WEIGHT, "convolution", "wio"),
        "Table": ((9, 4), Type.EMBEDDING, "embedding", "io"),
    }
    workload = Workload()
    workload.model_params_types = {path.lower(): row[1] for path, row in tensors.items()}
    params = {path: jnp.zeros(row[0]) for path, row in tensors.items()}
    _, trainer = submission("sgd").init_optimizer_state(workload, params, None, None, KEY)
    views = metaopt.layout.read(trainer.layout, {"~": params})
    found = {view.path.removeprefix("~/"): (view.role, view.axes) for view in views}
    assert found == {path: row[2:] for path, row in tensors.items()}


def test_an_unknown_workload_raises_the_error_that_the_harness_expects():
    get_batch_size = submission("sgd", batch_sizes={"mine": 8}).get_batch_size
    assert (get_batch_size("mine"), get_batch_size("wmt")) == (8, 128)
    with pytest.raises(ValueError, match="wmt_post_ln"):
        get_batch_size("wmt_post_ln")


@pytest.mark.parametrize(
    ("source", "values", "message"),
    [
        ("sgd", trial(warmup_factor=0.1), "warmup_factor"),
        ("sgd:learning_rate=1", trial(learning_rate=0.1), "learning_rate twice"),
        (baselines.SGD(0.1), trial(learning_rate=0.1), "Only a SPEC"),
        ("sgd", trial(label_smoothing=2), "label_smoothing"),
    ],
)
def test_no_hyperparameter_is_ignored(source, values, message):
    with pytest.raises(MetaoptError, match=message):
        harness(submission(source), values)
