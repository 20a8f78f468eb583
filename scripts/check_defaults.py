"""Checks that meta-training works with its defaults, on tasks such as users bring.

For each task it specialises `pretrained@1`, and meta-trains `learnable_adam`, with no other
key. It prints their test losses on fresh seeds, and `learnable_adam`'s speed-up over tuned Adam:
with a constant rate, as `learnable_adam` has, and with a benchmark's usual schedule. The same
command continues. All of it takes about an hour.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax
import pandas
import sklearn.datasets
import tyro

import metaopt
from metaopt import tasks
from metaopt._util.trees import Tree
from metaopt.outer_train import TrainResult, problem
from metaopt.outer_train.evaluator import RANKING_ROUNDS
from metaopt.outer_train.history import Gain, number
from metaopt.outer_train.judge import Judge
from metaopt.tasks import datasets

STEPS = 200
Loss = Callable[[jax.Array, jax.Array], jax.Array]
CROSS_ENTROPY: Loss = optax.softmax_cross_entropy_with_integer_labels


def own_model(
    name: str, x: np.ndarray, y: np.ndarray, shapes: list[tuple[int, ...]], loss: Loss
) -> tasks.Task:
    """Convolutions and dense layers in plain JAX, with half of the rows to train on."""

    def init(key: jax.Array) -> Tree:
        draw, keys = jax.nn.initializers.lecun_normal(), jax.random.split(key, len(shapes))
        return [
            {"w": draw(k, s), "b": np.zeros(s[-1], "float32")}
            for k, s in zip(keys, shapes, strict=True)
        ]

    def mean_loss(params: Tree, batch: Tree, key: jax.Array) -> jax.Array:
        hidden = batch["x"]
        for layer in params:
            if layer["w"].ndim == 4:
                axes = "NHWC", "HWIO", "NHWC"
                output = jax.lax.conv_general_dilated(
                    hidden, layer["w"], (2, 2), "SAME", dimension_numbers=axes
                )
            else:
                output = hidden.reshape(len(hidden), -1) @ layer["w"]
            hidden = jax.nn.relu(output := output + layer["b"])
        return loss(output, batch["y"]).mean()

    order = np.random.default_rng(0).permutation(len(x))
    parts = np.split(order, [len(x) // 2, 3 * len(x) // 4])
    train, valid, test = ({"x": np.float32(x[rows]), "y": y[rows]} for rows in parts)
    return tasks.from_arrays(
        init=init, loss=mean_loss, data=train, valid=valid, test=test, batch_size=32, name=name
    )


def user_tasks(folder: Path) -> dict[str, Callable[[], tasks.TaskFamily]]:
    rng, (images, labels) = np.random.default_rng(0), sklearn.datasets.load_digits(return_X_y=True)
    images = images / 16
    noisy = np.where(rng.random(len(labels)) < 0.15, rng.permutation(labels), labels)
    x, y = sklearn.datasets.make_friedman1(6000, noise=0.5, random_state=0)
    points, classes = sklearn.datasets.make_classification(
        8000, 30, n_informative=12, n_classes=5, random_state=0
    )
    folder.mkdir(parents=True, exist_ok=True)
    pandas.DataFrame(x).add_prefix("x").assign(y=y).to_csv(folder / "numbers.csv", index=False)
    cancer = sklearn.datasets.load_breast_cancer(as_frame=True).frame
    cancer.to_csv(folder / "few_rows.csv", index=False)
    np.savez(folder / "classes.npz", x=points, y=classes)
    (folder / "manual.txt").write_text(datasets.python_manual(), "utf-8")

    def from_file(name: str) -> tasks.TaskFamily:
        return tasks.from_spec(str(folder / name))[0]

    large = np.asarray(50 * y[:, None], np.float32)
    models: dict[str, tuple[np.ndarray, np.ndarray, list[tuple[int, ...]], Loss]] = {
        "overfitting": (images, noisy, [(64, 48), (48, 10)], CROSS_ENTROPY),
        "large_targets": (x, large, [(10, 32), (32, 32), (32, 1)], optax.squared_error),
        "convnet": (
            images.reshape(-1, 8, 8, 1),
            labels,
            [(3, 3, 1, 8), (3, 3, 8, 16), (64, 10)],
            CROSS_ENTROPY,
        ),
        "autoencoder": (images, images, [(64, 32), (32, 12), (12, 64)], optax.squared_error),
        "logistic": (points, classes, [(30, 5)], CROSS_ENTROPY),
    }
    names = "numbers.csv", "few_rows.csv", "classes.npz", "manual.txt"
    return {name: functools.partial(from_file, name) for name in names} | {
        name: functools.partial(own_model, name, *model) for name, model in models.items()
    }


def on_test_rows(result: TrainResult, task: tasks.TaskFamily) -> str:
    """The kept weights against the start."""
    built = problem.build(result.out / "recipe.toml", {"tasks": task})
    judge = Judge(built)
    start, kept = (judge.evaluator(built)(x, RANKING_ROUNDS) for x in (built.start(), result.theta))
    assert result.verdict is not None
    seconds = metaopt.learned.read(result.out).provenance["compute"]["seconds"]
    valid = " -> ".join(number(float(np.median(scores.values))) for scores in (start, kept))
    test = Gain.of(start.test_scores, kept.test_scores)
    cost = f"{result.step} steps, {seconds:.0f} s"
    return f"{result.verdict.outcome}, valid {valid}, test gain {test}, {cost}"


def over_tuned_adam(result: TrainResult, task: tasks.TaskFamily) -> str:
    references = ["adam:schedule=constant,label=constant", "adam:label=scheduled"]
    results = metaopt.benchmark.run(
        out=result.out / "benchmark",
        optimizers=f"{result.out}:label=learned",
        references=references,
        tasks=[task],
        steps=STEPS,
        split="valid",
        max_budget=2,
        seeds=32,  # fewer cannot tell a tenth
        tuning_seeds=8,
        progress=False,
    )
    texts = []
    for name in ("constant", "scheduled"):
        standing = results.standing("learned", name)
        speedup = "saturated" if standing.saturated else f"{standing.bound}{standing.speedup:.2f}x"
        texts.append(f"over {name} Adam {speedup}, loss ratio {standing.gap.ratio:.2f}")
    return "; ".join(texts)


def main(
    out: Path = Path("runs/check_defaults"),
    only: tuple[str, ...] = (),
    start: str | None = "pretrained@1",
    optimizer: str | None = "learnable_adam",
) -> None:
    """Prints a line for each task and run.

    Args:
        out: The folder for the data and the runs.
        only: The tasks to run. Default: all.
        start: The weights to specialise, or None.
        optimizer: The architecture to hold against tuned Adam, or None.
    """
    metaopt.devices.configure()
    known = user_tasks(out / "data")
    for name in only or known:
        task = known[name]()
        for key, value in (("init_from", start), ("optimizer", optimizer)):
            if value is None:
                continue
            result = metaopt.train(
                None, out=out / name / key, progress=False, **{key: value, "tasks": task}
            )
            if not result.finished:
                raise KeyboardInterrupt
            speedups = f"; {over_tuned_adam(result, task)}" if key == "optimizer" else ""
            print(f"{name}, {value}: {on_test_rows(result, task)}{speedups}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
