"""The translation from JAX to PyTorch: its operations, every optimizer, and where it can run."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, random_theta, slow_except

import metaopt
from metaopt import baselines, learned
from metaopt.baselines import registry
from metaopt.learned.overflow import without_overflow

torch = pytest.importorskip("torch")
nn = torch.nn

from metaopt.torch import Optimizer, _modules  # noqa: E402
from metaopt.torch._translation import kernels, program  # noqa: E402

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ORDER = np.array([3, -1, 9, 0])
FUNCTIONS = {
    "integers": lambda x: [(7 * x).astype(int) // 2, (7 * x).astype(int) % 3, jnp.round(x)],
    "zeros": lambda x: [jnp.maximum(x, 0) == 0, jnp.log(x) == 0, -0.0 * x == 0],
    "rounding": lambda x: [jax.lax.reduce_precision(x, 8, bits) for bits in (7, 10)],
    "shapes": lambda x: [jnp.tile(x, (2, 1))[::-3], jnp.roll(x, 2), jnp.pad(x, ((1, 0), (0, 2)))],
    "products": lambda x: [jnp.einsum("ab,cb,ad->dc", x, x, x), jnp.vdot(x, x), x @ x[0]],
    "reductions": lambda x: [x.argmax(0), x.min(1), x.cumsum(1), (x > 0).sum(), jnp.sort(x, 0)],
    "gather": lambda x: [x[ORDER], jnp.take(x, ORDER, 1, fill_value=2), jnp.diagonal(x)],
    "batched gather": lambda x: [jnp.take_along_axis(x, x.argsort(1), 1)],
    "scatter": lambda x: [x.at[ORDER].add(1.0), x.at[:, ORDER[:3]].set(x[:, :3])],
    "blocks": lambda x: [
        jax.lax.dynamic_update_slice(x, jax.lax.dynamic_slice(x, (x.argmax(), 1), (2, 3)), (1, 9))
    ],
    "scan": lambda x: jax.lax.scan(lambda c, row: (c * row, c + x[0]), x[1], x, reverse=True),
    "while": lambda x: [
        jax.vmap(lambda v: jax.lax.while_loop(lambda v: v @ v < 99, lambda v: 2 * v, v))(x)
    ],
    "switch": lambda x: [jax.lax.switch(x.argmax() % 3, [jnp.sin, jnp.negative, lambda x: x], x)],
    "decompositions": lambda x: [
        jnp.linalg.eigvalsh(x @ x.T),
        jnp.linalg.eigvalsh(jnp.log(x @ x.T - 99)),
        jnp.linalg.pinv(x),
        abs(jnp.linalg.qr(x.T)[0]),
    ],
    "on the host": lambda x: [
        jax.random.normal(jax.random.fold_in(jax.random.key(1), x.argmax()), (3,)),
        jnp.linalg.solve(x @ x.T, x),
        jax.lax.top_k(x, 2)[0],
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operations_give_what_jax_gives(name):
    x = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")
    expected = list(map(np.array, jax.jit(FUNCTIONS[name])(x)))
    arguments = [program.Argument(array) for array in (x, *expected)]
    module = program.translate(
        lambda x, *_: dict(enumerate(FUNCTIONS[name](x), 1)), arguments, DEVICE
    )
    module(tensors := [torch.tensor(y, device=DEVICE) for y in (x, *map(np.zeros_like, expected))])
    assert_close([tensor.cpu().numpy() for tensor in tensors], [x, *expected], atol=1e-5)
    assert ("through_numpy" in module.code) == (name == "on the host")


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_operations_give_what_jax_gives(is_transposed):
    def change(a, b, odd, sums):
        doubled = 2 * a  # it is overwritten between its product and that product's sum
        terms = doubled * b
        sums = jnp.stack([jnp.sum((doubled + 1) ** 2), terms.sum(), jnp.sum(a * b.T)])
        return {2: without_overflow(odd), 3: sums}

    a, b = np.random.default_rng(0).normal(size=(2, 70, 70)).astype("float32")
    odd = np.float32([0, -3, 1e15, 2e15, -1e30, np.inf, -np.inf, np.nan])
    arrays = [a, b, odd, np.zeros(3, "float32")]
    tensors = [torch.tensor(x.T.copy()).t() if is_transposed else torch.tensor(x) for x in arrays]
    module = program.translate(change, list(map(program.Argument, arrays)), torch.device("cpu"))
    module(tensors)
    expected = change(*arrays)
    np.testing.assert_array_equal(tensors[2], expected[2])
    assert_close(tensors[3].numpy(), expected[3], rtol=1e-4)
    assert "hardshrink" in module.code and ".sum(" not in module.code


def test_no_argument_is_overwritten_while_it_is_still_needed():
    def change(a, b, c):
        doubled = 2 * c
        return {0: b.T, 1: a + doubled.T, 2: doubled + doubled.T + c}

    arrays = list(np.random.default_rng(0).normal(size=(3, 70, 70)).astype("float32"))
    tensors = list(map(torch.tensor, arrays))
    program.translate(change, list(map(program.Argument, arrays)), torch.device("cpu"))(tensors)
    assert_close([tensor.numpy() for tensor in tensors], list(change(*arrays).values()))


@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_the_cpus_product_is_the_plain_one_in_any_memory_layout(batch, monkeypatch):
    monkeypatch.setattr(kernels, "_PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    square, wide = torch.randn(*batch, 128, 128), torch.randn(*batch, 128, 200)
    for a, b in (
        (square, wide),
        (square.mT, wide.mT.contiguous().mT),
        (wide.mT, square),
        (wide, wide.mT),
    ):
        torch.testing.assert_close(kernels.product(a, b), a @ b, rtol=1e-4, atol=1e-4)


def make(name):
    if name.startswith("pretrained"):
        return metaopt.pretrained(version=int(name[-1]))
    if name in learned.names():
        return learned.get(name).opt_fn(random_theta(learned.get(name)))
    if name == "wrapped":
        options = {"clip_norm": 1.0, "accumulate": 2, "zero_nans": True, "ema": 0.5, "graft": "sgd"}
        return baselines.get("adamw", learning_rate=0.01, cautious_decay=0.1, **options)
    rate = {} if name == "piecewise_linear_adam" else {"learning_rate": 0.01}
    return baselines.get(name, **rate)


def layers():
    """Returns square layers, since a null space has no one basis for the decompositions to find."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Conv1d(2, 4, 2))


def follow_jax(model, opt, steps):
    params = _modules.parameters(model.to(DEVICE))
    start = {path: param.numpy(force=True).copy() for path, param in params.items()}
    layout = _modules.layout(model, params, metaopt.Layout())
    optimizer = Optimizer(model, opt, 30)
    state = jax.jit(lambda params: opt.init(params, num_steps=30, layout=layout))(start)

    @jax.jit
    def update(state, grads, loss):
        key = jax.random.fold_in(jax.random.key(0), state.iteration)
        return opt.update(state, grads, loss, key=key, grad_fn=lambda point: grads)

    for step in range(steps):
        grads = {path: torch.randn(param.shape) for path, param in params.items()}

        def closure(grads=grads, loss=3 / (step + 1)):
            for path, param in params.items():
                param.grad = grads[path].to(DEVICE)
            return loss

        state = update(state, jax.tree.map(torch.Tensor.numpy, grads), optimizer.step(closure))
    optimizer.eval()
    for path, expected in jax.device_get(opt.get_eval_params(state)).items():
        error = abs(params[path].numpy(force=True) - expected).max()
        assert error <= 2e-3 * abs(expected - start[path]).max() + 1e-6, path


EVERY = [*registry.all_names(), *learned.names(), "pretrained1", "pretrained2", "wrapped"]


@pytest.mark.parametrize("name", slow_except(EVERY, "muon", "wrapped"))
def test_every_optimizer_takes_the_steps_that_it_takes_in_jax(name, monkeypatch):
    monkeypatch.setattr(program, "_WORTH_UNSTACKING", 0)
    monkeypatch.setattr(program, "_WORTH_UNSTACKING_ON_GPU", 0)
    follow_jax(layers(), make(name), steps=12)


@pytest.mark.slow
def test_the_shipped_optimizer_takes_those_steps_on_large_matrices():
    torch.manual_seed(0)
    shapes = [(136, 260), (260, 136), (190, 190)] * 2
    model = nn.Sequential(nn.Embedding(300, 136), *(nn.Linear(*shape) for shape in shapes))
    follow_jax(model, metaopt.pretrained(), steps=4)


class Newton(metaopt.base.Optimizer):
    def rule(self, num_steps):
        def solve(grad, param):
            matrix = grad.reshape(len(grad), -1)
            return -jnp.linalg.solve(matrix @ matrix.T + jnp.eye(len(grad)), matrix).reshape(
                grad.shape
            )

        return optax.stateless_with_tree_map(solve)


def test_a_users_rule_may_use_any_primitive():
    follow_jax(layers(), Newton(), steps=2)


def with_gradients(model):
    for param in model.parameters():
        param.grad = torch.ones_like(param).cumsum(0).sin()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_shipped_step_reads_no_value_on_the_host(dtype):
    model = with_gradients(layers().to("meta", dtype))  # such a tensor has no values to read
    optimizer = Optimizer(model, metaopt.pretrained(), 10)
    optimizer.step()
    optimizer.step()
    assert all(x.is_meta for entry in optimizer.state.values() for x in entry.values())
    assert model[1].weight._version > 0


@pytest.mark.slow
def test_the_shipped_step_compiles_as_one_graph():
    models, graphs = [with_gradients(layers().to(DEVICE)) for _ in range(2)], []
    eager, compiled = (Optimizer(model, metaopt.pretrained(), 10) for model in models)
    step = torch.compile(compiled.step, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(3):
        eager.step()
        step()
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert len(graphs) == 1


@pytest.mark.slow
def test_the_shipped_steps_temporaries_are_smaller_than_the_weights():
    model = with_gradients(nn.Sequential(*(nn.Linear(128, 256) for _ in range(16))))
    optimizer = Optimizer(model, metaopt.pretrained(), 10)
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    peak = np.cumsum([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]).max()
    assert 0 < peak < 0.6 * sum(param.nbytes for param in model.parameters())
