"""The tasks that fine-tune a published model: fully, with LoRA, or under a new head."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._rules.facts import Facts
from metaopt._util.errors import check_count
from metaopt._util.trees import Tree
from metaopt.layout import Layout
from metaopt.tasks.base import SPLITS, LossOutput, Task, draw_rows
from metaopt.tasks.datasets import Splits
from metaopt.tasks.losses import cross_entropy
from metaopt.tasks.real.text import BERT_MASK, SUBJECTS
from metaopt.tasks.real.transformers import BERT_WORDS, Published

_SPECIAL_TOKENS = BERT_MASK + 1  # keep their numbers, by which a model knows them
_OUTPUTS_FIRST = Layout(outputs_first=True)
_WITH_HEAD = Layout(outputs_first=True, heads=["classifier"])


@dataclasses.dataclass(frozen=True)
class _FromPublished(Task):
    """A task that starts from published weights. Those that it freezes are its model state."""

    model: Published
    """The model that it starts from."""
    data_name: str
    """The name of the data set."""
    about: str
    """The inputs and the target, in words."""
    load: Callable[[], Splits]
    """The function that gives the rows, in the model's published tokens."""
    batch_size: int
    """The number of rows in a batch."""
    num_steps: int
    """The step budget."""
    name: str = "task"
    """The name under which it is reported."""

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, 2**20)

    @property
    def model_name(self) -> str:
        return self.model.name

    def summary(self) -> str:
        return f"{super().summary()}; {self.about}; {self.model_name}, batches of {self.batch_size}"

    @functools.cached_property
    def _original_data(self) -> Splits:
        return self.load()

    def batch(self, data: Tree, key: jax.Array, split: str = "train") -> Tree:
        return draw_rows(data[split], key, self.batch_size)

    def num_rows(self, split: str) -> int:
        return len(self.data[split]["x"])

    def facts(self, num_steps: Any) -> Facts:
        return Facts(num_steps * (self.batch_size / self.num_rows("train")), fine_tuning=1.0)


@dataclasses.dataclass(frozen=True)
class FineTuning(_FromPublished):
    """A language model goes on predicting tokens, in a new domain."""

    vocabulary: int | None = None
    """If given, the model keeps only this many tokens: those that the data uses most. The others
    become one token, which starts as their mean, and which the loss never asks for."""
    lora_rank: int | None = None
    """If given, every matrix of the blocks gets an adapter of this rank (Hu et al., 2021), and the
    published weights are frozen."""
    splits: tuple[str, ...] = (*SPLITS, "old")
    """The split `old` is of the domain that the weights were trained on, to show what is lost."""
    layout: Layout | None = _OUTPUTS_FIRST
    """How optimizers see the parameters."""

    @property
    def model_name(self) -> str:
        return self.model.name + (f" with LoRA of rank {self.lora_rank}" if self.lora_rank else "")

    @functools.cached_property
    def _tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The published numbers of the tokens that are kept, and of the others that occur."""
        assert self.vocabulary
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
        if not self.vocabulary:
            return self._original_data
        kept, _ = self._tokens

        def renumber(tokens: np.ndarray) -> np.ndarray:
            numbers = np.where(np.isin(tokens, kept), np.searchsorted(kept, tokens), len(kept))
            return numbers.astype(np.int32)

        return {s: jax.tree.map(renumber, rows) for s, rows in self._original_data.items()}

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        weights = dict(self.model.weights)
        for name in self.model.vocabulary_tensors if self.vocabulary else ():
            kept, others = self._tokens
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

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        logits = self.model.outputs(self.model, params | (model_state or {}), batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        if not self.vocabulary:
            return losses.mean(), (model_state, {})
        is_kept = batch["y"] < self.vocabulary - 1
        return jnp.sum(losses, where=is_kept) / jnp.maximum(is_kept.sum(), 1), (model_state, {})


@dataclasses.dataclass(frozen=True)
class NewHead(_FromPublished):
    """An encoder learns to classify, with a new head and its last blocks. The rest is frozen.

    The tokens that never occur are dropped from its vocabulary, which changes no result.
    """

    classes: int = SUBJECTS
    """The number of classes."""
    blocks: int = 2
    """The number of blocks that are trained."""
    layout: Layout | None = _WITH_HEAD
    """How optimizers see the parameters."""

    @property
    def model_name(self) -> str:
        return f"{self.model.name}'s last {self.blocks} blocks, with a new head"

    @functools.cached_property
    def _tokens(self) -> np.ndarray:
        """The published numbers of the tokens that occur. Padding comes first, and so stays 0."""
        return np.unique(np.concatenate([rows["x"] for rows in self._original_data.values()]))

    @functools.cached_property
    def data(self) -> Splits:
        return {
            split: rows | {"x": np.searchsorted(self._tokens, rows["x"]).astype(np.int32)}
            for split, rows in self._original_data.items()
        }

    def init(self, key: jax.Array) -> tuple[Tree, Tree]:
        words = self.model.weights[BERT_WORDS][self._tokens]
        frozen = jax.tree.map(jnp.asarray, self.model.weights | {BERT_WORDS: words})
        last = tuple(f"bert.encoder.layer.{n}." for n in range(self.model.layers)[-self.blocks :])
        params = {name: frozen.pop(name) for name in list(frozen) if name.startswith(last)}
        shape = self.classes, words.shape[1]
        params["classifier.weight"] = 0.02 * jax.random.normal(key, shape, jnp.float32)
        params["classifier.bias"] = jnp.zeros(self.classes, jnp.float32)
        return params, frozen

    def loss(
        self, params: Tree, model_state: Tree, batch: Tree, key: jax.Array, training: bool = True
    ) -> LossOutput:
        embeddings = self.model.outputs(self.model, params | model_state, batch["x"])
        logits = embeddings @ params["classifier.weight"].T + params["classifier.bias"][None]
        loss, metrics = cross_entropy(logits, batch)
        return loss, (model_state, metrics)
