"""What release 1 (commit 110e4d9) offers and computes, described through its public names alone.

`test_release.py` holds today's code to the record in `data/release_1`. To make that record anew,
run this file from `tests/data` with a checkout of that commit on `PYTHONPATH`.
"""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import jax
import numpy as np
from helpers import DATA, random_theta, random_tree, trajectory

import metaopt

RECORD = DATA / "release_1"
MODULES = ("", ".base", ".baselines", ".baselines.schedules", ".benchmark", ".cli", ".demo")
MODULES += (".devices", ".estimators", ".learned", ".outer_train", ".tasks")
COMMANDS = ("demo", "train", "benchmark", "report", "import", "list")

# No covariance here ever has two equal eigenvalues, whose basis would be up to rounding.
MODELS = {
    "vectors": {"a": (), "b": (3,), "c": (7,), "d": (1, 5)},
    "matrices": {"b": (4,), "tall": (5, 4), "u": (4, 4), "v": (4, 4), "wide": (4, 130)},
    "convolution": {"b": (5,), "kernel": (2, 1, 3, 5), "out": (2, 1)},
    "long": {"b": (4,), "w": (5, 4)},  # some decays take effect only after 40 steps
}
OPTIONS = {"velo": {"lstm_size": 8, "mlps": 4}, "celo": {"lstm_size": 8}}
OTHERS = ("mlp", "adafac_mlp", "rnn_mlp", "nn_adam", "velo", "celo", "celo2")
OTHERS += ("muon", "soap", "shampoo")
VERSION_1 = metaopt.learned.weights.PRETRAINED.with_name("pretrained.safetensors")
CASES = [("pretrained", model) for model in MODELS] + [(name, "mixed") for name in OTHERS]
MIXED = {"b": (4,), "c": (4,), "kernel": (2, 1, 3, 5), "u": (5, 4), "v": (5, 4)}

RUNS = ("eigen", "adafac_mlp")
RECIPE = {"tasks": "two_layers.py:task", "estimator": "pes", "pairs": 3, "window": 4}
RECIPE |= {"min_horizon": 14, "max_horizon": 20, "outer_optimizer": "sgdm", "outer_rate": 0.01}
STOPPED_AT, CONTINUED_TO = 2, 5


def parameters(function):
    """Each one's name, kind and default."""
    listed = inspect.signature(function).parameters.values()
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed
    ]


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)} if inspect.isfunction(value) else {}
    own = [kind for kind in value.__mro__ if kind.__module__.startswith("metaopt")]
    names = {name for kind in own for name in vars(kind) if not name.startswith(("_", "model_"))}
    members = {name: describe(getattr(value, name)) for name in sorted(names)}
    if hasattr(value, "model_fields"):
        fields = value.model_fields.items()
        listed = [[name, "KEYWORD_ONLY", repr(field.default)] for name, field in fields]
        return {"parameters": listed, "members": members}
    return {"parameters": [] if issubclass(value, Exception) else parameters(value)} | {
        "members": members
    }


def surface(modules):
    found = {}
    for module in (importlib.import_module(f"metaopt{name}") for name in modules):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = describe(getattr(module, name))
    for package in (metaopt.learned, metaopt.estimators):
        for name in package.names():
            kind = type(package.get(name))
            found[f"{package.__name__}.get({name})"] = {"parameters": parameters(kind)}
    for package in (metaopt.baselines, metaopt.tasks):
        found |= {f"{package.__name__}.get({name})": {} for name in package.names()}
    return found | {f"metaopt.tasks.suite({name})": {} for name in metaopt.tasks.suite_names()}


def flags(help_text):
    return sorted(set(re.findall(r"--[a-z][a-z-]+", help_text)))


def path_of(name, model):
    """The parameters' distance from their start, after each step, until past the run's end."""
    if name == "pretrained":
        optimizer = metaopt.load(VERSION_1, weight_decay=0.5 if model == "convolution" else 0.0)
    elif name in metaopt.learned.names():
        architecture = metaopt.learned.get(name, **OPTIONS.get(name, {}))
        optimizer = architecture.opt_fn(random_theta(architecture))
    else:
        optimizer = metaopt.baselines.get(name, learning_rate=0.01)
    shapes = MODELS.get(model, MIXED)
    horizon = 100 if model == "long" else 20
    start, drift = random_tree(shapes), random_tree(shapes, 1)
    noise = random_tree(shapes, 2, steps=(horizon * 6 // 5,))
    start = jax.tree.map(lambda x: np.float32(0.3 * x), start)
    grads = jax.tree.map(lambda p, d, n: 0.5 * (p + d) + n, start, drift, noise)
    return jax.tree.map(np.subtract, trajectory(optimizer, start, grads, horizon), start)


def record():
    paths = {f"{n}/{m}/{key}": x for n, m in CASES for key, x in path_of(n, m).items()}
    np.savez(RECORD / "trajectories.npz", **paths)
    for name in RUNS:
        run, further = RECORD / name, Path("further")
        metaopt.train(out=run, optimizer=name, outer_steps=STOPPED_AT, **RECIPE)
        for path in (*run.glob("events.*"), run / ".lock"):  # events name the machine
            path.unlink(missing_ok=True)
        shutil.copytree(run, further)
        metaopt.train(run / "recipe.toml", out=further, outer_steps=CONTINUED_TO)
        shutil.copy(further / "optimizer.safetensors", RECORD / f"{name}_continued.safetensors")
        shutil.rmtree(further)


if __name__ == "__main__":
    record()
