"""The PyTorch bridge, against PyTorch's own optimizers and against the same steps in JAX.

Like the other tests of the bridge, these use a GPU if there is one.
"""

import contextlib
import copy
import io
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close

import metaopt
from metaopt import MetaoptError, baselines

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (  # noqa: E402
    checkpoint_wrapper,
)
from torch.nn.utils import prune  # noqa: E402

from metaopt.torch import Optimizer, _modules  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(DEVICE, dtype)


def adamw():
    return baselines.AdamW(0.01, weight_decay=0.1)


def torch_adamw(model):
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    return torch.optim.AdamW(groups, 0.01)


class Polyak(metaopt.base.Optimizer):
    needs_loss = True

    def rule(self, num_steps):
        return optax.polyak_sgd(max_learning_rate=100.0)


def loss_of(model):
    inputs = torch.linspace(-1, 2, 20).reshape(5, 4).to(next(model.parameters()))
    return (model(inputs) - 1).abs().square().mean()


def train(model, optimizer, steps=3, loss_fn=loss_of):
    def closure():
        optimizer.zero_grad()
        loss = loss_fn(model)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return weights(model)


def weights(model):
    wide = {
        name: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
        for name, p in model.named_parameters()
    }
    return {name: tensor.cpu().numpy() for name, tensor in wide.items()}


def assert_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float64, 1e-13), (torch.cfloat, 1e-6)]
)
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_momentum_takes_pytorchs_steps(dtype, tolerance):
    ours, theirs = mlp(dtype), mlp(dtype)
    actual = train(ours, Optimizer(ours, baselines.SGDM(0.1, 0.9)))
    expected = train(theirs, torch.optim.SGD(theirs.parameters(), 0.1, 0.9))
    assert_close(actual, expected, 0, tolerance)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    "make",
    [
        Polyak,
        lambda: baselines.Muon(0.02),
        pytest.param(metaopt.pretrained, marks=pytest.mark.slow),
    ],
    ids=["polyak", "muon", "pretrained"],
)
def test_steps_equal_those_in_jax_and_continue_exactly(make):
    model, opt = mlp(), make()
    optimizer, params = Optimizer(model, opt, 20), weights(model)
    state = opt.init(params, num_steps=20, layout=metaopt.Layout(outputs_first=True))
    update = jax.jit(opt.update)
    for _ in range(3):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        grads = {name: p.grad.cpu().numpy().copy() for name, p in model.named_parameters()}
        state = update(state, grads, loss.item())
        assert optimizer.step(loss=loss) is loss
    assert_close(weights(model), state.params, atol=1e-5)

    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    twin = mlp()
    resumed = Optimizer(twin, make(), 20)
    twin.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    assert_equal(train(twin, resumed), train(model, optimizer))


def test_views_and_unusual_memory_stay_in_place():
    def unusual():
        torch.manual_seed(0)
        flat = torch.randn(40)
        tensors = [
            flat[1:7],
            flat[10:34].view(4, 6)[:, ::2],
            torch.randn(3, 4).T,
            torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
            torch.randn(3).share_memory_(),
            torch.randn(()),
            torch.randn(0, 2),
        ]
        return flat, nn.ParameterList(tensors)

    def loss_fn(model):
        return sum(p.sin().sum() for p in model)

    (flat, ours), (their_flat, theirs) = unusual(), unusual()
    places = [(p.data_ptr(), p.stride()) for p in ours[:5]]
    optimizer, reference = Optimizer(ours, adamw()), torch_adamw(theirs)
    assert_close(train(ours, optimizer, 2, loss_fn), train(theirs, reference, 2, loss_fn))
    view = ours.state_dict()["5"]
    assert_close(train(ours, optimizer, 3, loss_fn), train(theirs, reference, 3, loss_fn))
    assert view == ours[5] and places == [(p.data_ptr(), p.stride()) for p in ours[:5]]
    assert_close(flat.numpy(), their_flat.numpy())


def test_a_step_in_inference_mode_leaves_the_model_trainable():
    model = mlp()
    loss_of(model).backward()
    with torch.inference_mode():
        Optimizer(model, baselines.SGD(0.1)).step()
    assert not model[0].weight.is_inference()


def test_autograd_notices_a_step():
    for model in mlp(), mlp().share_memory():
        loss = sum(p.square().sum() for p in model.parameters())
        loss.backward(retain_graph=True)
        Optimizer(model, baselines.SGD(0.1)).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_parameter_without_a_gradient_rests_with_its_state():
    def run(model, optimizer):
        train(model, optimizer, 2)
        train(model, optimizer, 2, lambda model: model[0].weight.square().sum())
        optimizer.zero_grad()
        optimizer.step()
        return train(model, optimizer, 2)

    ours, theirs = mlp(), mlp()
    expected = run(theirs, torch.optim.SGD(theirs.parameters(), 0.1, 0.9))
    assert_close(run(ours, Optimizer(ours, baselines.SGDM(0.1, 0.9))), expected)


def test_frozen_parameters_have_no_state_and_start_afresh_when_unfrozen():
    ours, theirs = mlp(), mlp()
    layout = metaopt.Layout(heads=["2"])
    optimizer, reference = Optimizer(ours, adamw(), layout=layout), torch_adamw(theirs)
    for is_trained, runs in (False, 1), (True, 2), (False, 2):
        ours[0].requires_grad_(is_trained)
        theirs[0].requires_grad_(is_trained)
        assert_close(train(ours, optimizer), train(theirs, reference))
        assert (ours[0].weight in optimizer.state) == (runs == 2)
        assert len({int(entry["run"]) for entry in optimizer.state.values()}) == runs


def test_tied_weights_and_sparse_gradients():
    def run(make):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5), nn.Embedding(5, 2, sparse=True))
        model.to(DEVICE)
        model[1].weight, tokens = model[0].weight, torch.tensor([1, 1, 3], device=DEVICE)
        return train(
            model, make(model), 3, lambda m: m[:2](tokens).sin().sum() + m[2](tokens).sin().sum()
        )

    expected = run(lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert_close(run(lambda model: Optimizer(model, baselines.SGD(0.1))), expected)


def test_the_modules_give_the_layout():
    class Conv1D(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(4, 12))

    model = nn.ModuleDict(
        {
            "tied_head": nn.Linear(4, 9, bias=False),
            "table": nn.Embedding(9, 4),
            "inner": nn.ModuleDict({"table": nn.Linear(4, 6)}),
            "embed": nn.Linear(3, 4, bias=False),
            "down": nn.Conv1d(2, 5, 3),
            "up": nn.ConvTranspose2d(2, 5, 3, bias=False),
            "mix": nn.MultiheadAttention(4, 2, add_bias_kv=True),
            "memory": nn.LSTM(3, 5),
            "gpt": Conv1D(),
            "whiten": nn.LayerNorm((3, 4)),
            "classifier": nn.Linear(4, 2),
            "last": nn.Linear(4, 7),
            "mixture": nn.ParameterList([torch.zeros(2, 8, 4)]),
        }
    )
    model["tied_head"].weight = model["table"].weight
    layout = metaopt.Layout(heads=["last"], stacked=["mixture"])
    table = Optimizer(torch.compile(model, backend="eager"), adamw(), layout=layout).describe()
    rows = {line.split()[0]: " ".join(line.split()) for line in table.splitlines()}
    for path, reading in {
        "tied_head/weight": "io embedding (9, 4)",
        "inner/table/weight": "oi matrix (4, 6)",
        "embed/weight": "oi matrix (3, 4)",
        "down/weight": "oiw convolution (6, 5)",
        "up/weight": "ioww convolution (18, 5)",
        "mix/in_proj_weight": "oi matrix (4, 12)",
        "mix/bias_k": "vector (4,)",
        "memory/weight_ih_l0": "oi matrix (3, 20)",
        "gpt/weight": "io matrix (4, 12)",
        "whiten/weight": "vector (12,)",
        "classifier/weight": "oi head (4, 2)",
        "last/weight": "oi head (4, 7)",
        "mixture/0": "soi matrix 2 x (4, 8)",
    }.items():
        assert reading in rows[f"~/{path}"]


@pytest.mark.parametrize(("is_format_1", "inner"), [(False, "matrix"), (True, "head")])
def test_a_head_is_the_outermost_of_its_name_except_in_a_state_of_format_1(is_format_1, inner):
    model = nn.Sequential(nn.Linear(4, 4), mlp(), nn.Linear(3, 2))
    params = {
        f"~/{name}/weight": model.get_submodule(name.replace("/", ".")).weight
        for name in ("1/2", "2")
    }
    layout = _modules.layout(model, params, metaopt.Layout(heads=["2"]), not is_format_1)
    views = metaopt.layout.read(layout, _modules.shapes(params))
    assert [view.role for view in views] == [inner, "head"]


def test_it_follows_a_model_that_is_cast_or_reloaded():
    ours, theirs = mlp(), mlp()
    optimizer = Optimizer(ours, baselines.SGDM(0.1, 0.9))
    reference = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for change in (
        lambda model: model,
        lambda model: model.load_state_dict(mlp().state_dict(), assign=model is ours),
        lambda model: model.double(),
    ):
        change(ours)
        change(theirs)
        assert_close(train(ours, optimizer), train(theirs, reference))
    ours[2] = nn.Linear(6, 2).to(DEVICE, torch.float64)
    with pytest.raises(MetaoptError, match=r"~/2/weight of shape \(3, 6\)"):
        train(ours, optimizer)


def test_copies_and_saved_states_are_independent():
    model = mlp()
    optimizer = Optimizer(model, adamw())
    train(model, optimizer)
    twin, saved = copy.deepcopy((model, optimizer)), optimizer.state_dict()
    before = copy.deepcopy(model.state_dict())
    expected = train(model, optimizer)
    assert_equal(train(*twin), expected)
    for _ in range(2):
        model.load_state_dict(before)
        optimizer.load_state_dict(saved)
        assert_equal(train(model, optimizer), expected)


def test_schedulers_and_loss_scaling_work_as_with_pytorchs_adamw():
    def run(make):
        model, scaler = mlp(), torch.amp.GradScaler(DEVICE)
        optimizer = make(model)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 8, cycle_momentum=False)
        for factor in 1, 1, torch.inf, 1, 1:
            optimizer.zero_grad()
            scaler.scale(factor * loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return weights(model)

    assert_close(run(lambda model: Optimizer(model, adamw())), run(torch_adamw))


def test_sam_repeats_the_closure_uphill_and_leaves_no_trace():
    def noisy():
        layers = mlp(), nn.BatchNorm1d(3, affine=False), nn.Dropout(), nn.Linear(3, 1)
        return nn.Sequential(*layers).to(DEVICE)

    theirs = noisy()
    theirs[0][2].bias = None  # batch norm cancels it, and Adam would amplify its rounding error
    ours, probe, reference = copy.deepcopy(theirs), copy.deepcopy(theirs), torch_adamw(theirs)
    optimizer = Optimizer(ours, baselines.SAM(0.01, weight_decay=0.1, rho=0.5))
    for seed in range(3):
        torch.manual_seed(seed)
        grads = torch.autograd.grad(loss_of(theirs), list(theirs.parameters()))
        norm = torch.cat([grad.ravel() for grad in grads]).norm()
        for moved, param, grad in zip(probe.parameters(), theirs.parameters(), grads, strict=True):
            moved.data = param.data + 0.5 * grad / norm
        torch.manual_seed(seed)
        uphill = torch.autograd.grad(loss_of(probe), list(probe.parameters()))
        for param, grad in zip(theirs.parameters(), uphill, strict=True):
            param.grad = grad
        reference.step()
        torch.manual_seed(seed)
        train(ours, optimizer, 1)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours[3].weight.grad, grads[-2])


def test_averaged_weights_are_lent_and_taken_back():
    model = mlp()
    optimizer, average = Optimizer(model, baselines.EMA(baselines.SGD(0.1), 0.5)), weights(model)
    for _ in range(3):
        trained = train(model, optimizer, 1)
        average = jax.tree.map(lambda x, p: (x + p) / 2, average, trained)
        with optimizer.averaged():
            assert_close(weights(model), average)
            with pytest.raises(MetaoptError, match="inside averaged"):
                optimizer.step()
        assert_equal(weights(model), trained)
        optimizer.param_groups[0]["lr"] /= 2  # the average must follow the scaled steps


def test_eval_and_train_work_as_in_the_schedulefree_package():
    schedulefree = pytest.importorskip("schedulefree")
    ours, theirs = mlp(), mlp()
    optimizer = Optimizer(ours, baselines.ScheduleFreeAdamW(0.03, 0.9, 0.99))
    reference = schedulefree.AdamWScheduleFree(theirs.parameters(), 0.03, (0.9, 0.99))
    for _ in range(2):
        reference.train()
        optimizer.train()
        assert_close(train(ours, optimizer), train(theirs, reference), atol=1e-5)
        for each in optimizer, reference, optimizer:
            each.eval()
        assert_close(weights(ours), weights(theirs), atol=1e-5)
    with pytest.raises(MetaoptError, match=r"optimizer.train\(\)"):
        train(ours, optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_is_changed_after_eval_stays_as_it_was_left(dtype):
    model = mlp(dtype)
    optimizer = Optimizer(model, baselines.EMA(baselines.SGD(0.1), 0.5))
    train(model, optimizer)
    expected = copy.deepcopy(model.state_dict())
    optimizer.eval()
    model[0].weight.data[0] = 7
    expected["0.weight"] = model[0].weight.detach().clone()
    optimizer.train()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_eval_leaves_an_earlier_average_that_was_loaded():
    model = mlp()
    optimizer = Optimizer(model, baselines.EMA(baselines.SGD(0.1), 0.5))
    train(model, optimizer)
    with optimizer.averaged():
        best = copy.deepcopy(model.state_dict())
    train(model, optimizer)
    model.load_state_dict(best)
    optimizer.eval()
    torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)


@pytest.mark.parametrize(("stated", "planned"), [(10, 10), (4, 10), (8, 8), (30, 30), (5, None)])
def test_a_loaded_run_takes_the_length_that_is_stated(stated, planned):
    model, opt = mlp(), baselines.SGD(baselines.schedules.WarmupLinear(0.1))
    first, second = Optimizer(model, opt, 10), Optimizer(model, opt, stated)
    train(model, first, 6)
    if planned is None:
        with pytest.raises(MetaoptError, match="has taken 6 of its 10 steps"):
            second.load_state_dict(first.state_dict())
        return
    second.load_state_dict(first.state_dict())
    before = train(model, second, planned - 7)
    last = train(model, second, 1)
    assert not all(jax.tree.leaves(jax.tree.map(np.array_equal, before, last)))
    assert_equal(train(model, second, 1), last)  # the rate has reached zero


@pytest.mark.parametrize("make", [adamw, metaopt.pretrained])
def test_it_follows_parameters_that_pruning_renames(make):
    ours, theirs = mlp(), mlp()
    optimizer, reference = Optimizer(ours, make(), 9), Optimizer(theirs, make(), 9)
    train(ours, optimizer)
    prune.identity(ours[0], "weight")
    train(ours, optimizer)
    prune.remove(ours[0], "weight")
    state, optimizer = optimizer.state_dict(), Optimizer(ours, make(), 9)
    optimizer.load_state_dict(state)
    train(ours, optimizer)
    train(theirs, reference, 9)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_compiled_step_notices_unfreezing_and_eval():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = Optimizer(model, baselines.EMA(baselines.SGD(0.1), 0.5))
    step = torch.compile(optimizer.step, backend="eager")
    for is_trained in False, False, True:
        before = model[0].requires_grad_(is_trained).weight.clone()
        loss_of(model).backward()
        step()
    assert_close(
        weights(model)["0.weight"], (before - 0.1 * model[0].weight.grad).numpy(force=True)
    )
    optimizer.eval()
    with pytest.raises(Exception, match=r"optimizer.train\(\)"):
        step()


def test_lr_starts_at_a_rate_that_is_a_class_attribute():
    class Fixed(metaopt.base.Optimizer):
        learning_rate = 0.25

        def rule(self, num_steps):
            return optax.sgd(self.learning_rate)

    assert Optimizer(mlp(), Fixed()).param_groups[0]["lr"] == 0.25


def test_the_lr_of_an_optax_rule_is_its_rate_unless_a_state_of_format_1_had_it_as_a_factor():
    opt, models = baselines.get("adan", learning_rate=0.01), [mlp(), mlp()]
    new, old = (Optimizer(model, opt) for model in models)
    old.load_state_dict({"param_groups": [{"lr": 1.0}], "metaopt": {"version": 1, "runs": []}})
    assert [one.param_groups[0]["lr"] for one in (new, old)] == [0.01, 1.0]
    assert_equal(train(models[0], new), train(models[1], old))


@pytest.mark.parametrize("how", ["averaged", "averaged, optimizer first", "eval"])
def test_a_checkpoint_at_the_average_resumes_exactly(how):
    model, twin = mlp(), mlp()
    optimizer, resumed = (Optimizer(m, baselines.ScheduleFreeAdamW(0.03)) for m in (model, twin))
    train(model, optimizer, 5)
    if how == "eval":
        optimizer.eval()
    with contextlib.nullcontext() if how == "eval" else optimizer.averaged():
        saved, average = (
            through_a_file([model.state_dict(), optimizer.state_dict()]),
            weights(model),
        )
    for part, state in list(zip((twin, resumed), saved, strict=True))[:: -1 if "," in how else 1]:
        part.load_state_dict(state)
    if how == "eval":
        assert_equal(weights(twin), average)
        optimizer.train()
        resumed.train()
    assert_equal(train(twin, resumed), train(model, optimizer))


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("flat", [False, True])
def test_distributed_checkpoints_helpers_take_no_step_and_lose_no_state(steps, flat):
    from torch.distributed.checkpoint import state_dict as dcp

    def make(model):
        return model, Optimizer(model, baselines.EMA(adamw()))

    options, first = dcp.StateDictOptions(flatten_optimizer_state_dict=flat), make(mlp())
    train(*first, steps)
    first[1].zero_grad()
    saved = dcp.get_optimizer_state_dict(*first, options=options)
    second = make(copy.deepcopy(first[0]))
    assert dcp.get_optimizer_state_dict(*second, options=options).keys() == saved.keys()
    dcp.set_optimizer_state_dict(*second, saved, options=options)
    expected = train(*make(mlp()), steps + 3)
    assert_equal([train(*first), train(*second)], [expected] * 2)


ACCUMULATORS = {
    "ours": lambda: baselines.Accumulate(baselines.SGDM(0.1, 0.9), 2),
    "optax": lambda: baselines.OptaxOptimizer(optax.MultiSteps(optax.sgd(0.1, 0.9), 2)),
    "in a group": lambda: baselines.Groups(baselines.SGD(0.0), {"*": ACCUMULATORS["ours"]()}),
}


@pytest.mark.parametrize("name", ACCUMULATORS)
def test_a_parameter_that_some_microbatches_skip_steps_by_their_mean(name):
    def model():
        return nn.ParameterList([torch.ones(1, 2), torch.ones(1, 3)])

    ours, theirs = model(), model()
    optimizer = Optimizer(ours, ACCUMULATORS[name]())
    reference = torch.optim.SGD(theirs.parameters(), 0.1, 0.9)
    for window in (0, 1), (1, 1), (1, 0), (0, 0), (0, 1):
        reference.zero_grad()
        for used in window:
            train(ours, optimizer, 1, lambda model, used=used: model[used].square().sum())
            (theirs[used].square().sum() / 2).backward()
        reference.step()
        assert_close(weights(ours), weights(theirs), atol=1e-5)


@pytest.mark.parametrize("wrap", [lambda opt: opt, baselines.ZeroNans])
def test_an_average_goes_on_towards_a_parameter_that_rests(wrap):
    model = mlp()
    optimizer = Optimizer(model, wrap(baselines.EMA(baselines.SGDM(0.1), 0.5)))
    average = weights(model)
    for loss_fn in [loss_of, *[lambda model: model[0].weight.square().sum()] * 2, loss_of]:
        trained = train(model, optimizer, 1, loss_fn)
        average = jax.tree.map(lambda x, p: (x + p) / 2, average, trained)
    with optimizer.averaged():
        assert_close(weights(model), average)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_lose_no_step_to_rounding_and_resume_exactly(dtype):
    def make():
        model = nn.ParameterList([torch.ones(2, dtype=dtype, device=DEVICE)])
        return model, Optimizer(model, baselines.Adam(1e-4))

    def total(model):
        return model[0].sum()

    first, second = make(), make()
    train(*first, 125, total)
    for part, source in zip(second, first, strict=True):
        part.load_state_dict(through_a_file(source.state_dict()))
    assert_equal(train(*second, 125, total), train(*first, 125, total))
    assert first[0][0].dtype == dtype and first[0][0][0] == torch.tensor(0.975).to(dtype)


def test_float32_weights_have_the_state_of_pytorchs_adamw_and_no_more():
    model = mlp()
    train(model, optimizer := Optimizer(model, adamw()), 1)
    for param in model.parameters():
        assert [x.shape for x in optimizer.state[param].values() if x.ndim] == [param.shape] * 2


def test_an_open_ended_run_goes_on_learning():
    model = nn.ParameterList([torch.zeros(1)])
    decaying = baselines.SGD(baselines.schedules.WarmupLinear(1.0))
    optimizer = Optimizer(model, decaying, math.inf)
    before = train(model, optimizer, 1100, lambda model: model[0].sum())["0"]
    step = train(model, optimizer, 1, lambda model: model[0].sum())["0"] - before
    assert -0.6 < step < -0.5


def reading(model):
    rows = [re.split(r"\s{2,}", row) for row in Optimizer(model, adamw()).describe().splitlines()]
    return sorted(tuple(row[3:5]) for row in rows[1:] if row[3] != "vector")


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
        lambda layer: checkpoint_wrapper(nn.utils.parametrizations.weight_norm(layer)),
        lambda layer: torch.compile(layer, backend="eager"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*weight_norm.*")
def test_roles_survive_whatever_wraps_a_module(wrap):
    def model(wrap):
        layers = {"table": nn.Embedding(9, 8), "up": nn.ConvTranspose1d(6, 4, 3)}
        layers |= {"mix": nn.Linear(3, 5), "lm_head": nn.Linear(4, 9)}
        return nn.ModuleDict({name: wrap(layer) for name, layer in layers.items()})

    assert reading(model(wrap)) == reading(model(lambda layer: layer))


@pytest.mark.parametrize(
    ("case", "name", "options"),
    [
        ("weight_norm", "muon", {}),
        ("bfloat16", "adamw", {"ema": 0.9}),
        ("unfrozen", "lion", {"schedule": "warmup_linear"}),
    ],
)
def test_a_state_of_format_1_continues(case, name, options):
    """Each file has the model and the optimizer after 4 steps, and the model after 8."""
    start, state, expected = torch.load(Path(__file__).parent / f"data/torch_format_1/{case}.pt")
    wrap = nn.utils.parametrizations.weight_norm if case == "weight_norm" else lambda layer: layer
    model = nn.Sequential(
        wrap(nn.Embedding(7, 4)), wrap(nn.Linear(4, 4)), nn.Tanh(), nn.Linear(4, 7)
    )
    model.load_state_dict(start, assign=True)
    for steps in range(4, 6), range(6, 8):  # the second time, from format 2
        optimizer = Optimizer(model, baselines.get(name, learning_rate=0.01, **options), 12)
        optimizer.load_state_dict(state)
        for step in steps:
            tokens = (torch.arange(12) * (step + 1)) % 7
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens).float(), (3 * tokens + 1) % 7).backward()
            optimizer.step()
        state = optimizer.state_dict()
    tolerance = 0.02 if case == "bfloat16" else 1e-6  # it no longer loses steps to rounding
    torch.testing.assert_close(model.state_dict(), expected, rtol=tolerance, atol=tolerance / 4)


def loaded(model, source):
    train(model, source, 1)
    Optimizer(model, adamw()).load_state_dict(source.state_dict())


def with_setting(model, opt=None, **settings):
    optimizer = Optimizer(model, opt or adamw())
    optimizer.param_groups[0].update(settings)
    optimizer.step()


def overlapping(model):
    model[2].bias.data = model[0].bias.data[:3]
    return model


def split(model):
    model[0].to("meta")
    return model


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda m: Optimizer(m.parameters(), adamw()), "Module itself"),
        (lambda m: Optimizer(m, "adamw"), "must be a base.Optimizer"),
        (lambda m: Optimizer(m[1], adamw()), "no parameters"),
        (lambda m: Optimizer(m, baselines.HeavyBall(0.1)).step(), "num_steps"),
        (lambda m: Optimizer(m, Polyak()).step(), "needs the loss"),
        (lambda m: Optimizer(m, Polyak()).step(loss=torch.ones(2)), "one number"),
        (lambda m: Optimizer(m, adamw()).step(loss_of(m)), r"step\(loss=...\)"),
        (lambda m: Optimizer(m, baselines.SAM(0.1)).step(), "closure"),
        (lambda m: Optimizer(m, adamw()).add_param_group({"params": []}), "Groups"),
        (lambda m: Optimizer(m, adamw(), layout=metaopt.Layout(heads=["x"])).step(), "matches no"),
        (lambda m: with_setting(m, baselines.ScheduleFreeAdamW(0.1), lr=1), "averages its own"),
        (lambda m: Optimizer(split(m), adamw()).step(), f"both {DEVICE}(:0)? and meta"),
        (lambda m: Optimizer(overlapping(m), adamw()).step(), "share their memory"),
        (lambda m: with_setting(m, weight_decay=0.2), "Give weight_decay to opt"),
        (lambda m: with_setting(m, lr=-1.0), "lr must be"),
        (lambda m: loaded(m, torch_adamw(m)), "not made by"),
        (lambda m: loaded(m, Optimizer(m, baselines.SGDM(0.1))), "does not fit AdamW"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(MetaoptError, match=message):
        action(mlp())


def test_replicas_see_one_loss(monkeypatch):
    for name, stand_in in {
        "is_initialized": lambda: True,
        "get_world_size": lambda: 2,
        "all_reduce": lambda value: value.add_(5.0 / 2),
    }.items():
        monkeypatch.setattr(torch.distributed, name, stand_in)
    loss = torch.tensor(1.0, dtype=torch.float64)
    model = nn.ParameterList([torch.zeros(1)])
    model[0].grad = torch.ones(1)
    Optimizer(model, Polyak()).step(loss=loss)
    assert model[0].item() == pytest.approx(-3.0) and loss == 1.0


@pytest.mark.slow
def test_only_the_bridge_needs_torch_and_keeps_jax_off_the_cards():
    program = """
import sys
import jax, metaopt
metaopt.pretrained
assert "torch" not in sys.modules and not jax.config.jax_platforms
sys.modules["torch"] = None
try:
    import metaopt.torch
except ImportError as error:
    print(error)
del sys.modules["torch"]
import metaopt.torch
assert jax.config.jax_platforms == "cpu"
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_PLATFORMS"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "needs PyTorch" in printed


@pytest.mark.slow
def test_the_shipped_optimizer_averages_only_past_its_end_and_without_a_scheduler():
    model = mlp()
    optimizer = Optimizer(model, metaopt.pretrained(), num_steps=5)

    def averages():
        trained = model[0].weight.detach().clone()
        with optimizer.averaged():
            differs = not torch.equal(model[0].weight, trained)
        assert torch.equal(model[0].weight, trained)
        return differs

    train(model, optimizer, 5)
    optimizer.eval()  # it changes nothing, so the next steps need no `train`
    assert not averages()
    train(model, optimizer, 5)
    assert averages()
    optimizer.param_groups[0]["lr"] = 0.5
    train(model, optimizer, 1)
    assert not averages()
