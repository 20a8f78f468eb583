"""PyTorch's loaders, and Equinox and NNX modules, in `from_arrays`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PLAIN, ROOT

import metaopt
from metaopt import MetaoptError, baselines, tasks
from metaopt._run import inner
from metaopt._util import trees

X = np.random.default_rng(0).normal(2, 1, size=(100, 3)).astype("float32")
Y = X @ np.float32([1, -1, 0.5])
KEY = jax.random.key(0)


def linear_task(data, **options):
    def loss(params, batch, key):
        x, y = batch
        return jnp.mean((x @ params - y) ** 2)

    return tasks.from_arrays(
        init=lambda _: jnp.zeros(3), loss=loss, data=data, batch_size=10, **options
    )


def test_a_list_of_batches_is_its_rows():
    listed = list(zip(np.array_split(X, 7), np.array_split(Y, 7), strict=True))
    task = linear_task(listed, valid=iter(listed), test=[X, Y])
    assert task.data_digest() == linear_task((X, Y), valid=(X, Y), test=(X, Y)).data_digest()


@pytest.mark.slow
def test_a_data_loader():
    torch = pytest.importorskip("torch")
    rows = torch.utils.data.TensorDataset(torch.tensor(X, requires_grad=True), torch.tensor(Y))
    shuffled, plain = (torch.utils.data.DataLoader(rows, 32, shuffle=s) for s in (True, False))
    before = torch.get_rng_state()
    task, again = (linear_task(shuffled, valid=plain, test=(X, Y), chunk_rows=100) for _ in "ab")
    assert (task.data["valid"][0] == X).all() and (torch.get_rng_state() == before).all()
    first, second = (task.data_at(step)["train"][1] for step in (0, 10))
    assert sorted(first) == sorted(second) == sorted(Y) and (first != second).any()
    torch.manual_seed(1)
    assert (again.data_at(10)["train"][1] == second).all()
    with pytest.raises(MetaoptError, match="Wrap it in a DataLoader"):
        linear_task(rows)


def check_training(task):
    """The loss falls, and dropout is on in training alone. Returns the last state."""
    optimizer = baselines.Adam(0.03)

    @jax.jit
    def run(data):
        def step(state, key):
            return inner.train_step(task, optimizer, state, data, inner.step_keys(key))

        state, losses = jax.lax.scan(
            step, optimizer.init(*task.init(KEY)), jax.random.split(KEY, 80)
        )
        batch, outputs = task.batch(data, KEY), []
        for training in (True, False):
            first, (moved, _) = task.loss(state.params, state.model_state, batch, KEY, training)
            outputs.append(
                first - task.loss(state.params, moved, batch, jax.random.key(1), training)[0]
            )
        return state, losses, outputs

    state, losses, (in_training, in_evaluation) = run(task.data)
    assert losses[-10:].mean() < 0.5 * losses[:3].mean()
    assert in_training != 0 and in_evaluation == 0
    return state


@pytest.mark.slow
def test_an_equinox_module():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        mlp: eqx.nn.MLP
        dropout: eqx.nn.Dropout
        order: jax.Array
        finish: object = eqx.field(static=True)

    def init(key):
        mlp = eqx.nn.MLP(3, "scalar", 8, 1, key=key)
        return Model(mlp, eqx.nn.Dropout(0.02), jnp.arange(3), lambda y: 2 * y)

    def loss(model, batch, key):
        x = model.dropout(batch[0][:, model.order], key=key)
        return jnp.mean((model.finish(jax.vmap(model.mlp)(x)) - batch[1] - 3) ** 2)

    state = check_training(tasks.from_arrays(init=init, loss=loss, data=(X, Y)))
    assert trees.size(state.params) == 4 * 8 + 9
    with pytest.raises(MetaoptError, match="init must be a function of a key"):
        tasks.from_arrays(init=init(KEY).mlp, loss=loss, data=(X, Y))


@pytest.mark.slow
def test_an_nnx_module():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def init(key):
        rngs = nnx.Rngs(key)
        norm, dropout = nnx.BatchNorm(3, momentum=0.9, rngs=rngs), nnx.Dropout(0.05, rngs=rngs)
        return nnx.Sequential(norm, dropout, nnx.Linear(3, 1, rngs=rngs))

    def loss(model, batch, key):
        return jnp.mean((model(batch[0])[:, 0] - batch[1]) ** 2)

    state = check_training(tasks.from_arrays(init=init, loss=loss, data=(X, Y)))
    (mean,) = (x for name, x in trees.by_path(state.model_state).items() if "mean" in name)
    np.testing.assert_allclose(mean, X.mean(0), atol=0.15)
    assert trees.size(state.params) == 6 + 4


@pytest.mark.slow
def test_meta_training_on_a_module_resumes(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    recipe = {"optimizer": "learnable_sgd", "tasks": f"{ROOT}/tasks/nnx_batch_norm.py"}
    recipe |= {"pairs": 1, "window": 2, "devices": 1, "progress": False, "out": tmp_path}
    recipe |= PLAIN
    first, second = (metaopt.train(outer_steps=steps, **recipe).theta for steps in (1, 2))
    assert np.isfinite(second["learning_rate"]) and second != first
