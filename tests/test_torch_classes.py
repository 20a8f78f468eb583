"""Classes of `torch.optim` as optimizers in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_tree, trajectory
from jax.sharding import PartitionSpec

import metaopt
from metaopt import MetaoptError, baselines
from metaopt.baselines.from_torch import from_torch, is_torch_class

torch = pytest.importorskip("torch")

SHAPES = {"embed": (7, 4), "conv": (3, 3, 2, 5), "dense": (4, 6), "blocks": (2, 6, 3), "b": (6,)}
LAYOUT = metaopt.Layout(outputs_first=False, embeddings=["embed"], stacked=["blocks"])


def varying(x):
    return x + (0 * jax.lax.axis_index("runs")).astype(x.dtype)


def test_traced_settings_give_the_steps_of_the_built_in_twin_on_every_device():
    params, grads = random_tree(SHAPES), random_tree(SHAPES, 1, steps=(4,))

    def last(opt):
        state = opt.init(params, num_steps=4, layout=LAYOUT)
        state = jax.tree.map(varying, state)
        return jax.lax.scan(lambda s, g: (opt.update(s, g), None), state, grads)[0].params

    def both(rate, beta):
        rate = baselines.schedules.WarmupLinear(rate)
        theirs = from_torch(torch.optim.Adam, rate, betas=(beta, 0.99))
        return last(theirs), last(baselines.Adam(rate, beta, 0.99, epsilon_root=0.0))

    count, runs = 2 * jax.device_count(), PartitionSpec("runs")
    mesh = jax.sharding.Mesh(jax.devices(), "runs")
    sharded = jax.shard_map(jax.vmap(both), mesh=mesh, in_specs=runs, out_specs=runs)
    assert_close(*jax.jit(sharded)(*jnp.linspace(0.1, 0.9, 2 * count).reshape(2, -1)), atol=1e-5)


class RowSteps(torch.optim.Optimizer):
    """Moves row i by i times the step's number, which it keeps in an attribute."""

    seen = set()  # noqa: RUF012

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count, self.unpicklable = 0, lambda: None

    @torch.no_grad()
    def step(self):
        self.count += 1
        for param in self.param_groups[0]["params"]:
            self.seen.add(tuple(param.shape))
            param.movedim(0, -1).add_(self.count * torch.arange(len(param)))


def test_a_class_sees_outputs_first_and_keeps_its_attributes():
    opt, zeros = from_torch(RowSteps, 1.0), jax.tree.map(np.zeros_like, random_tree(SHAPES))
    state, update = opt.init(zeros, layout=LAYOUT), jax.jit(opt.update)
    moved = jax.device_get(update(update(state, zeros), zeros).params)
    assert RowSteps.seen == {(7, 4), (5, 2, 3, 3), (6, 4), (3, 6), (6,)}
    for name, axis in {"embed": 0, "conv": 3, "dense": 1, "blocks": 2, "b": 0}.items():
        assert (np.moveaxis(moved[name], axis, -1) == 3 * np.arange(SHAPES[name][axis])).all()


def test_a_class_keeps_the_ratio_between_the_rates_of_its_groups():
    class TwoRates(torch.optim.SGD):
        def __init__(self, params, lr):
            super().__init__([{"params": params[0], "lr": 0.1}, {"params": params[1]}], lr)

    ones = {"b": jnp.ones(2), "w": jnp.ones((2, 2))}
    rate = baselines.schedules.WarmupLinear(0.5)
    ours, twin = (opt.as_optax(4) for opt in (from_torch(TwoRates, rate), baselines.SGD(rate)))
    states = [tx.init(ones) for tx in (ours, twin)]
    for _ in range(3):
        pairs = zip((ours, twin), states, strict=True)
        (steps, expected), states = zip(*(tx.update(ones, s, ones) for tx, s in pairs), strict=True)
        assert_close(steps, {"b": expected["b"] / 5, "w": expected["w"]})


def test_a_schedule_free_class_is_evaluated_at_its_average():
    cls = pytest.importorskip("schedulefree").AdamWScheduleFree
    grads, param = random_tree({"w": (3,)}, steps=(5,))["w"], torch.nn.Parameter(torch.ones(3))
    opt, reference = from_torch(cls, 0.1), cls([param], 0.1)
    state = opt.init(jnp.ones(3))
    reference.train()
    for grad in grads:
        state, param.grad = opt.update(state, grad), torch.tensor(grad)
        reference.step()
    reference.eval()
    assert_close(opt.get_eval_params(state), param.detach().numpy())


def test_a_class_that_cannot_step_is_named():
    assert is_torch_class(torch.optim.LBFGS) and not is_torch_class(baselines.SGD)
    with pytest.raises(MetaoptError, match=r"LBFGS cannot take a plain step.*closure"):
        trajectory(from_torch(torch.optim.LBFGS, 1.0), jnp.ones(2), jnp.ones((1, 2)))


@pytest.mark.slow
def test_sgd_scores_as_its_built_in_twin(tmp_path):
    results = metaopt.benchmark.run(
        optimizers=metaopt.benchmark.tunable("mine", torch.optim.SGD, lr="1e-2..1"),
        references="sgd:learning_rate=1e-2..1,label=twin",
        tasks="wine_mlp",
        steps=20,
        seeds=2,
        trials=4,
        max_budget=1,
        progress=False,
        out=tmp_path,
    )
    ours, theirs = (results.cell(name, "wine_mlp").outcome for name in ("mine", "twin"))
    assert [trial.tuned for trial in ours.trials] == [trial.tuned for trial in theirs.trials]
    assert_close(np.array(ours.finals("valid/loss")), np.array(theirs.finals("valid/loss")), 1e-3)
