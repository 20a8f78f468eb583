"""nanoGPT's language model, which serves its published setting and the ladder."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metaopt._rules.facts import Facts
from metaopt._util.errors import check_count
from metaopt._util.trees import Tree
from metaopt.layout import Layout
from metaopt.tasks import download, published
from metaopt.tasks.base import SPLITS, LossOutput, Task
from metaopt.tasks.real import models, transformers

LAYOUT = Layout(outputs_first=True, embeddings=["wte", "wpe"])
_DEVIATION = 0.02


def shakespeare() -> dict[str, np.ndarray]:
    """Tiny Shakespeare as nanoGPT splits it: the last tenth is for validation."""
    text = np.frombuffer(download.read(published.SHAKESPEARE_FILE), np.uint8)
    codes = np.unique(text, return_inverse=True)[1].astype(np.int8)
    return {"train": codes[: len(codes) * 9 // 10], "valid": codes[len(codes) * 9 // 10 :]}


@dataclasses.dataclass(frozen=True)
class NanoGPT(Task):
    """GPT-2 without biases or dropout, with tied embeddings, on a stream of characters.

    A training row starts anywhere in the stream. The rows of a final score do not overlap.
    """

    data_name: str
    """The name of the text."""
    load: Callable[[], dict[str, np.ndarray]]
    """The function that gives each split's stream."""
    symbols: int
    """The number of different characters."""
    context: int
    """The number of characters in a row."""
    size: int
    """The width of the residual stream."""
    head_size: int
    """The width of one attention head."""
    depth: int
    """The number of blocks."""
    batch_size: int
    """The number of rows in a batch."""
    num_steps: int
    """The step budget."""
    axes: tuple[str, ...] = ()
    """The axes of the ladder on which the task lies."""
    name: str = "task"
    """The name under which it is reported."""
    splits: tuple[str, ...] = SPLITS
    """The splits that `load` gives."""
    layout: Layout | None = LAYOUT
    """How optimizers see the parameters."""

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 2**20)
        places = {"width": self.size, "depth": self.depth}
        places |= {"batch": self.batch_size, "steps": self.num_steps}
        object.__setattr__(self, "scale_axes", {axis: places[axis] for axis in self.axes})

    @property
    def model_name(self) -> str:
        return f"nanoGPT of width {self.size} and depth {self.depth}"

    def summary(self) -> str:
        counts = ", ".join(f"{len(self.data[split]):,} {split}" for split in self.splits)
        batches = f"batches of {self.batch_size} x {self.context}"
        return f"{counts} characters of {self.data_name}; {self.model_name}, {batches}"

    @functools.cached_property
    def data(self) -> dict[str, np.ndarray]:
        return self.load()

    def _rows(self, stream: jax.Array, starts: jax.Array) -> Tree:
        places = starts[:, None] + jnp.arange(self.context + 1)[None]
        rows = jnp.asarray(stream).at[places].get(mode="clip").astype(jnp.int32)
        return {"x": rows[:, :-1], "y": rows[:, 1:]}

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        starts = jax.random.randint(key, (self.batch_size,), 0, len(data[split]) - self.context)
        return self._rows(data[split], starts)

    def num_rows(self, split: str) -> int:
        return (len(self.data[split]) - 1) // self.context

    def batch_of(self, data: Tree, rows: jax.Array, split: str) -> Tree:
        return self._rows(data[split], rows * self.context)

    def facts(self, num_steps: Any) -> Facts:
        return Facts(num_steps * (self.batch_size / self.num_rows("train")), fine_tuning=0.0)

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        n, norms = self.size, ["ln_f"]
        shapes = {"wte": (self.symbols, n), "wpe": (self.context, n)}
        for at in (f"h.{number}" for number in range(self.depth)):
            shapes |= {f"{at}.attn.c_attn": (3 * n, n), f"{at}.attn.c_proj": (n, n)}
            shapes |= {f"{at}.mlp.c_fc": (4 * n, n), f"{at}.mlp.c_proj": (n, 4 * n)}
            norms += [f"{at}.ln_1", f"{at}.ln_2"]
        ends = np.cumsum([rows * columns for rows, columns in shapes.values()])
        draws = jnp.split(_DEVIATION * jax.random.normal(key, (ends[-1],), jnp.float32), ends[:-1])
        params = {f"{name}.weight": jnp.ones(n, jnp.float32) for name in norms}
        for (name, shape), draw in zip(shapes.items(), draws, strict=True):
            factor = (2 * self.depth) ** -0.5 if name.endswith("c_proj") else 1
            params[f"{name}.weight"] = factor * draw.reshape(shape)
        return params, None

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        heads = self.size // self.head_size
        logits = transformers.gpt_logits(params, batch["x"], self.depth, heads)
        loss, metrics = models.token_loss(logits, batch)
        return loss, (model_state, metrics)
