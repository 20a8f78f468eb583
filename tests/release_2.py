"""What release 2 (commit 7212f9a) offers, computes and stores, through its public names alone.

`test_release_2.py` holds today's code to the record in `data/release_2`. The record was made by
running this file from `tests/data`, with a checkout of that commit on `PYTHONPATH`.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import release
from helpers import DATA, random_tree, trajectory

import metaopt

RECORD = DATA / "release_2"
MODULES = (*release.MODULES, ".layout")
COMMANDS = (*release.COMMANDS, "sweep", "inspect")

MODEL = {"gain": (), "bias": (6,), "tall": (9, 4), "wide": (4, 9), "conv": (2, 2, 3, 5)}
MODEL |= {"table": (11, 4), "head": (4, 3)}
ADAPTERS = {"a": (8, 2), "b": (2, 8)}
LAYOUT = metaopt.Layout(outputs_first=False, embeddings=["table"], heads=["head"])
REGIMES = {
    "plentiful": {"epochs": 1, "fine_tuning": False},
    "between": {"epochs": 2, "fine_tuning": False, "weight_decay": 0.5, "step_size": 0.5},
    "scarce": {"epochs": 200, "fine_tuning": False},
    "unknown": {"fine_tuning": False},
    "tuned": {"epochs": 3, "fine_tuning": True},
    "guessed": {},
    "adapted": {},
}

_SHORT = {"pairs": 2, "min_horizon": 6, "max_horizon": 12, "evaluate_every": 2}
_SHORT |= {"evaluate_seeds": 2, "outer_optimizer": "sgdm", "outer_rate": 0.01}
RUNS = {
    "specialised": {"init_from": "pretrained", "tasks": "regression.py:task", "window": 5},
    "metric": {"optimizer": "learnable_adam", "tasks": "regression.py:untested", "metric": "mae"},
    "resumed": {"optimizer": "learnable_sgdm", "tasks": "two_layers.py:task", "window": 4}
    | {"estimator": "resumed_es", "auto_defaults": False},
}
STOPPED_AT, CONTINUED_TO = 2, 6
SWEEP = _SHORT | {"optimizer": "learnable_sgd", "tasks": "regression.py:task", "outer_steps": 2}
SWEEP |= {"vary": {"sigma": [0.1, 0.3]}}
BENCHMARK = {"optimizers": ["pretrained", "sgd"], "references": "adamw", "split": "valid"}
BENCHMARK |= {"tasks": "regression.py:task", "steps": 20, "seeds": 2, "search": "grid"}
TORCH = {
    "pretrained": lambda: metaopt.pretrained(version=2, epochs=3),
    "adamw": lambda: metaopt.baselines.get("adamw", learning_rate=0.01),
    "schedule_free": lambda: metaopt.baselines.get("schedule_free_adamw", learning_rate=0.01),
}


class _WithLayout:
    def __init__(self, optimizer):
        self.update, self.get_params = optimizer.update, optimizer.get_params
        self.init = lambda params, num_steps: optimizer.init(params, None, num_steps, layout=LAYOUT)


def path_of(regime):
    """The parameters' distance from their start, after each step, until past the run's end."""
    optimizer = metaopt.pretrained(version=2, **REGIMES[regime])
    shapes, horizon = (ADAPTERS if regime == "adapted" else MODEL), 30
    start = jax.tree.map(lambda x: np.float32(0.3 * x), random_tree(shapes))
    drift, noise = random_tree(shapes, 1), random_tree(shapes, 2, steps=(horizon + 4,))
    fading = np.geomspace(1, 0.1, horizon + 4, dtype="float32")
    grads = jax.tree.map(lambda d, n: (fading * (0.5 * d + n).T).T, drift, noise)
    if regime == "adapted":
        start["b"] *= 0
    else:
        optimizer = _WithLayout(optimizer)
        grads["table"][:, -1] = grads["table"][::2, 0] = 0  # an unused row, and a rare one
    return jax.tree.map(np.subtract, trajectory(optimizer, start, grads, horizon), start)


def torch_run(name):
    """A model, its optimizer, and a function that takes the steps from `first` up to `last`."""
    import torch
    from torch import nn

    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 7))
    start = random_tree({key: tuple(x.shape) for key, x in model.state_dict().items()})
    model.load_state_dict({key: torch.from_numpy(0.5 * x) for key, x in start.items()})
    optimizer = metaopt.torch.Optimizer(model, TORCH[name](), num_steps=10)

    def train(first, last):
        for step in range(first, last):
            tokens = (torch.arange(12) * (step + 1)) % 7
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % 7).backward()
            optimizer.step()

    return model, optimizer, train


def _tidy(folder):
    for path in (*folder.rglob("events.*"), *folder.rglob(".lock"), *folder.rglob("*.html")):
        path.unlink()  # events name the machine, and pages are large
    for path in folder.rglob("commit_success.txt"):
        path.write_text("")  # it names the folder


def record():
    import torch

    listed = release.surface(MODULES)
    for command in COMMANDS:
        text = subprocess.check_output([sys.executable, "-m", "metaopt", command, "--help"])
        listed[f"metaopt {command}"] = release.flags(text.decode())
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in listed.items())
    (RECORD / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    paths = {f"{regime}/{key}": x for regime in REGIMES for key, x in path_of(regime).items()}
    np.savez(RECORD / "trajectories.npz", **paths)
    for name in TORCH:
        model, optimizer, train = torch_run(name)
        train(0, 4)
        saved = {"model": {key: x.clone() for key, x in model.state_dict().items()}}
        saved["optimizer"] = optimizer.state_dict()
        train(4, 8)
        torch.save(saved | {"continued": model.state_dict()}, RECORD / f"torch_{name}.pt")
    for name, recipe in RUNS.items():
        run, further = RECORD / name, Path("further")
        metaopt.train(out=run, outer_steps=STOPPED_AT, **_SHORT | recipe)
        _tidy(run)
        shutil.copytree(run, further)
        metaopt.train(out=further, outer_steps=CONTINUED_TO)
        shutil.copy(further / "latest.safetensors", RECORD / f"{name}_continued.safetensors")
        shutil.rmtree(further)
    metaopt.outer_train.sweep(out=RECORD / "sweep", **SWEEP)
    _tidy(RECORD / "sweep")
    results = metaopt.benchmark.run(out="benchmark", **BENCHMARK)
    shutil.copy("benchmark/results.json", RECORD / "results.json")
    speedups = {name: results.standing(name).speedup for name in BENCHMARK["optimizers"]}
    (RECORD / "speedups.json").write_text(json.dumps(speedups) + "\n")
    shutil.rmtree("benchmark")


if __name__ == "__main__":
    record()
