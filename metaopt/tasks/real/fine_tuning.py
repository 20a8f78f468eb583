"""Fine-tunes a published model, fully or with LoRA."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._util.errors import check_count
from metaopt._util.facts import Facts
from metaopt._util.trees import Tree
from metaopt.layout import Layout
from metaopt.tasks.base import SPLITS, LossOutput, Task, draw_rows
from metaopt.tasks.datasets import Splits
from metaopt.tasks.real.text import BERT_MASK
from metaopt.tasks.real.transformers import Published

_SPECIAL_TOKENS = BERT_MASK + 1  # keep their numbers, by which a model knows them


@dataclasses.dataclass(frozen=True)
class FineTuning(Task):
    """The split `old` is of the domain that the weights were trained on, to show what is lost.

    The vocabulary is cut to the tokens that the data uses most, since the whole one would be nine
    tenths of a small model. The others become one token, which starts as their mean, and which
    the loss never asks for.
    """

    model: Published
    data_name: str
    about: str
    load: Callable[[], Splits]
    vocabulary: int
    batch_size: int
    num_steps: int
    lora_rank: int | None = None
    """Adapts every matrix of the transformer's layers (Hu et al., 2021), and freezes the rest."""
    name: str = "task"
    splits: tuple[str, ...] = (*SPLITS, "old")

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 2**20)
        object.__setattr__(self, "layout", Layout(outputs_first=True))

    @property
    def model_name(self) -> str:
        return self.model.name + (f" with LoRA of rank {self.lora_rank}" if self.lora_rank else "")

    def summary(self) -> str:
        return f"{super().summary()}; {self.about}; {self.model_name}, batches of {self.batch_size}"

    @functools.cached_property
    def _original_data(self) -> Splits:
        return self.load()

    @functools.cached_property
    def _tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The published numbers of the tokens that are kept, and of the others that occur."""
        rows = self._original_data
        counts = np.bincount(
            np.concatenate([x.ravel() for split in ("train", "old") for x in rows[split].values()])
        )
        counts[:_SPECIAL_TOKENS] = counts.max()
        order = np.argsort(-counts, kind="stable")
        kept, others = np.split(order, [self.vocabulary - 1])
        return np.sort(kept), others[counts[others] > 0]

    @functools.cached_property
    def data(self) -> Splits:
        kept, _ = self._tokens

        def renumber(tokens: np.ndarray) -> np.ndarray:
            numbers = np.where(np.isin(tokens, kept), np.searchsorted(kept, tokens), len(kept))
            return numbers.astype(np.int32)

        return {s: jax.tree.map(renumber, rows) for s, rows in self._original_data.items()}

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        (kept, others), weights = self._tokens, dict(self.model.weights)
        for name in self.model.vocabulary_tensors:
            rest = weights[name][others].mean(0, np.float64, keepdims=True)
            weights[name] = np.concatenate([weights[name][kept], rest], dtype=np.float32)
        published = jax.tree.map(jnp.asarray, weights)
        if not self.lora_rank:
            return published, None
        adapters = {}
        matrices = [name for name, w in weights.items() if ".layer" in name and w.ndim == 2]
        sizes = [weights[name].shape[1] for name in matrices]
        draws = jax.random.uniform(key, (self.lora_rank, sum(sizes)), jnp.float32, -1, 1)
        for name, draw in zip(matrices, jnp.split(draws, np.cumsum(sizes)[:-1], 1), strict=True):
            (outputs, inputs), layer = weights[name].shape, name.removesuffix(".weight")
            adapters[f"{layer}.lora_A.weight"] = draw / inputs**0.5
            adapters[f"{layer}.lora_B.weight"] = jnp.zeros((outputs, self.lora_rank), jnp.float32)
        return adapters, published

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        return draw_rows(data[split], key, self.batch_size)

    def num_rows(self, split: str) -> int:
        return len(self.data[split]["x"])

    def facts(self, num_steps: Any) -> Facts:
        return Facts(num_steps * (self.batch_size / self.num_rows("train")), fine_tuning=1.0)

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        logits = self.model.logits(self.model, params | (model_state or {}), batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        is_kept = batch["y"] < self.vocabulary - 1
        return jnp.sum(losses, where=is_kept) / jnp.maximum(is_kept.sum(), 1), (model_state, {})
