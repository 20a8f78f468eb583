"""Small pretrained models to fine-tune. They are stored, so that they are the same everywhere."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from metaopt._util.trees import Tree

FILE = Path(__file__).with_name("starts.safetensors")
"""scripts/pretrain_starts.py writes this file. Its keys are `start/module/name`."""


@dataclasses.dataclass(frozen=True)
class Start:
    """A stored model, and the way to fine-tune it."""

    name: str
    """The name of the model in `FILE`."""
    head: str
    """The name of the model's last module."""
    has_new_head: bool = False
    """Whether the head starts from random weights."""
    lora_rank: int | None = None
    """With a rank, only adapters (Hu et al., 2021) on the hidden matrices are trained."""

    @functools.cached_property
    def _stored(self) -> dict[str, dict[str, np.ndarray]]:
        modules: dict[str, dict[str, np.ndarray]] = {}
        for key, array in sorted(safetensors.numpy.load_file(FILE).items()):
            start, module, name = key.split("/")
            if start == self.name and not (self.has_new_head and module == self.head):
                modules.setdefault(module, {})[name] = array.astype(np.float32)
        return modules

    def trainable(self, random: Tree) -> Tree:
        """Returns what the optimizer starts from, given the model's random weights."""
        if not (rank := self.lora_rank):
            return random | jax.tree.map(jnp.asarray, self._stored)
        matrices = {module: own["w"] for module, own in random.items() if "w" in own}
        del matrices[self.head]
        return {
            module: {"lora_a": w[:, :rank], "lora_b": 0 * w[:rank]}
            for module, w in matrices.items()
        }

    def weights(self, trained: Tree, sensitivity: Any) -> Tree:
        """Returns the model's weights, in which each change counts `sensitivity` times."""
        weights = trained | jax.tree.map(jnp.asarray, self._stored)
        for module in trained.keys() & self._stored.keys():
            own, first = trained[module], self._stored[module]
            if self.lora_rank:
                changes = {"w": own["lora_a"] @ own["lora_b"]}
            else:
                changes = {name: own[name] - first[name] for name in first}
            weights[module] = first | {k: first[k] + sensitivity * x for k, x in changes.items()}
        return weights
