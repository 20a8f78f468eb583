"""Trains GPT-2 small, of 124M parameters, from scratch with each optimizer. It needs a GPU.

    python scripts/compare_at_scale.py runs/gpt2 pretrained muon:learning_rate=0.002

A run makes at most one pass over English dictionaries, in batches of 32 x 256 tokens. The model
multiplies in bfloat16. Every run of a seed has the same first weights and batches. The validation
curves go to `curves.json`, and a run that is there already is skipped.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import tyro

import metaopt
from metaopt import base
from metaopt._util.trees import Tree
from metaopt.benchmark.trainer import curve_steps
from metaopt.learned import resolve
from metaopt.tasks.real import corpora, text
from metaopt.tasks.real.nanogpt import NanoGPT

GPT2 = NanoGPT(
    "dictionaries",
    dict,  # `Runs` makes the batches, so that no row is drawn twice
    symbols=50_304,
    context=256,
    size=768,
    head_size=64,
    depth=12,
    batch_size=32,
    num_steps=1200,
)
VALID_BATCHES = 16

Run = Callable[[int], Iterator[float]]
"""A run takes a seed, and yields the validation loss after each tenth of it."""


def dictionaries() -> np.ndarray:
    """Returns Webster's, WordNet, FOLDOC and the Jargon File, shuffled, in GPT-2's subwords."""
    senses = [f"{x.word}: {'; '.join([x.definition, *x.examples])}" for x in corpora.wordnet()]
    paragraphs = dict.fromkeys(corpora.webster() + senses + corpora.foldoc() + corpora.jargon())
    return text.gpt2_tokens(corpora.shuffled(list(paragraphs))).astype(np.uint16)


class Runs:
    """The data and the model's compiled programs, which all optimizers share."""

    def __init__(self, tokens: np.ndarray, model: NanoGPT = GPT2) -> None:
        shape = model.batch_size, model.context + 1
        batches = tokens[: len(tokens) // np.prod(shape) * np.prod(shape)].reshape(-1, *shape)
        self.valid, self.train = np.split(batches.astype(np.int32), [VALID_BATCHES])
        self.layout = model.layout

        def loss(params: Tree, rows: jax.Array) -> jax.Array:
            batch = {"x": rows[:, :-1], "y": rows[:, 1:]}
            with jax.default_matmul_precision("BF16_BF16_F32"):
                return model.loss(params, None, batch, jax.random.key(0))[0]

        self.gradient = jax.jit(jax.value_and_grad(loss))
        self.weights = jax.jit(lambda seed: model.init(jax.random.key(seed))[0])

    def compile(self, opt: base.Optimizer, steps: int) -> Run:
        if steps > len(self.train):
            raise SystemExit(f"The text lasts for {len(self.train)} steps.")
        init = jax.jit(lambda params: opt.init(params, num_steps=steps, layout=self.layout))
        shapes = self.weights.eval_shape(0)
        arguments = init.eval_shape(shapes), shapes, np.float32(0)
        start = init.lower(shapes).compile()
        update = jax.jit(opt.update, donate_argnums=0).lower(*arguments).compile()

        def run(seed: int) -> Iterator[float]:
            state, points = start(self.weights(seed)), curve_steps(steps)
            order = np.random.default_rng(seed).permutation(len(self.train))[:steps]
            for step, place in enumerate(order, 1):
                loss, grads = self.gradient(opt.get_params(state), self.train[place])
                state = update(state, grads, loss)
                if step in points:
                    params = opt.get_eval_params(state)
                    losses = [float(self.gradient(params, rows)[0]) for rows in self.valid]
                    yield float(np.mean(losses))

        return run


def main(out: Path, specs: list[str], /, steps: int = GPT2.num_steps, seed: int = 0) -> None:
    """Prints each run's last validation loss.

    Args:
        out: The folder for the tokens and the curves.
        specs: The optimizers. Each runs as it is given, so a baseline needs a rate and a schedule.
        steps: The length of a run.
        seed: It picks the first weights and the order of the batches.
    """
    metaopt.devices.configure()
    out.mkdir(parents=True, exist_ok=True)
    tokens, stored = out / "tokens.npy", out / "curves.json"
    if not tokens.exists():
        np.save(tokens, dictionaries())
    runs, curves = Runs(np.load(tokens)), json.loads(stored.read_text()) if stored.exists() else {}
    names = {f"{spec}, {steps} steps, seed {seed}": spec for spec in specs}
    new = {name: resolve.optimizer(x).build() for name, x in names.items() if name not in curves}
    with ThreadPoolExecutor(2) as pool:  # It compiles the next updates while the GPU trains.
        compiled = pool.map(lambda opt: runs.compile(opt, steps), new.values())
        for name in names:
            if name in new:
                curves[name] = [round(loss, 4) for loss in next(compiled)(seed)]
                stored.write_text(json.dumps(curves) + "\n")
            print(f"{curves[name][-1]:.4f}  {name}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
