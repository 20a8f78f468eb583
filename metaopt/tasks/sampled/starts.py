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
"""scripts/pretrain_starts.py writes it. Its keys are `start/module/name`."""


@dataclasses.dataclass(frozen=True)
class Start:
    name: str
    head: str
    """The name of that module."""
    has_new_head: bool = False
    lora_rank: int | None = None
    """Trains only adapters (Hu et al., 2021), on the matrices between the embeddings and head."""

    @functools.cached_property
    def _stored(self) -> dict[str, dict[str, np.ndarray]]:
        modules: dict[str, dict[str, np.ndarray]] = {}
        for key, array in sorted(safetensors.numpy.load_file(FILE).items()):
            start, module, name = key.split("/")
            if start == self.name and not (self.has_new_head and module == self.head):
                modules.setdefault(module, {})[name] = array.astype(np.float32)
        return modules

    def trainable(self, random: Tree) -> Tree:
        """What the optimizer starts from, given the model's random weights."""
        if not (rank := self.lora_rank):
            return random | jax.tree.map(jnp.asarray, self._stored)
        matrices = {module: own["w"] for module, own in random.items() if "w" in own}
        del matrices[self.head]
        return {
            module: {"lora_a": w[:, :rank], "lora_b": 0 * w[:rank]}
            for module, w in matrices.items()
        }

    def weights(self, trained: Tree, sensitivity: Any) -> Tree:
        """The model's weights, in which every change from the start counts `sensitivity` times."""
        weights = trained | jax.tree.map(jnp.asarray, self._stored)
        for module in trained.keys() & self._stored.keys():
            own, first = trained[module], self._stored[module]
            if self.lora_rank:
                changes = {"w": own["lora_a"] @ own["lora_b"]}
            else:
                changes = {name: own[name] - first[name] for name in first}
            weights[module] = first | {k: first[k] + sensitivity * x for k, x in changes.items()}
        return weights
