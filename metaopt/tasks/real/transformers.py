"""BERT and Pythia, as functions of their published weights, under the published names."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from metaopt._cpu.linalg import product
from metaopt.tasks.real.sources import HubFile
from metaopt.tasks.real.text import BERT_MASK, BERT_PAD

Weights = dict[str, jax.Array]

_ROTARY_SHARE, _ROTARY_BASE = 0.25, 10_000
_MOST_POSITIONS = 32


@dataclasses.dataclass(frozen=True)
class Published:
    name: str
    file: HubFile
    layers: int
    heads: int
    logits: Callable[["Published", Weights, jax.Array], jax.Array]
    unused: tuple[str, ...]
    """Parts of the names of tensors that `logits` does not read."""
    vocabulary_tensors: tuple[str, ...]
    """Those with a row for each token."""

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        weights = {}
        for name, tensor in sorted(safetensors.numpy.load(self.file.read()).items()):
            if not any(part in name for part in self.unused):
                name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
                rows = _MOST_POSITIONS if "position_embeddings" in name else None
                weights[name] = tensor[:rows].astype(np.float32)
        return weights


def _linear(w: Weights, name: str, x: jax.Array) -> jax.Array:
    y = product(x, w[f"{name}.weight"].T)
    if f"{name}.lora_A.weight" in w:
        y += product(product(x, w[f"{name}.lora_A.weight"].T), w[f"{name}.lora_B.weight"].T)
    return y + w.get(f"{name}.bias", 0)


def _norm(w: Weights, name: str, x: jax.Array, eps: float) -> jax.Array:
    normalised = jax.nn.standardize(x, epsilon=eps, algorithm="stable")  # type: ignore[call-arg]
    return normalised * w[f"{name}.weight"] + w[f"{name}.bias"]


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, seen: jax.Array) -> jax.Array:
    """Each is (batch, length, heads, size)."""
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(query.shape[-1])
    attention = jax.nn.softmax(jnp.where(seen, logits, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(*value.shape[:2], -1)


def _gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


def _rotate(x: jax.Array) -> jax.Array:
    half = int(x.shape[-1] * _ROTARY_SHARE) // 2
    angles = np.arange(x.shape[1])[:, None, None] * _ROTARY_BASE ** (-np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    a, b, rest = jnp.split(x, [half, 2 * half], -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)


def pythia_logits(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    """Of the token after each."""
    linear, norm = functools.partial(_linear, w), functools.partial(_norm, w, eps=1e-5)
    x, seen = w["gpt_neox.embed_in.weight"][tokens], jnp.tri(tokens.shape[1], dtype=bool)
    for number in range(model.layers):
        at = f"gpt_neox.layers.{number}"
        mixed = linear(f"{at}.attention.query_key_value", norm(f"{at}.input_layernorm", x))
        query, key, value = jnp.split(mixed.reshape(*tokens.shape, model.heads, -1), 3, -1)
        attended = _attend(_rotate(query), _rotate(key), value, seen)
        hidden = linear(f"{at}.mlp.dense_h_to_4h", norm(f"{at}.post_attention_layernorm", x))
        x += linear(f"{at}.attention.dense", attended)
        x += linear(f"{at}.mlp.dense_4h_to_h", _gelu(hidden))
    return linear("embed_out", norm("gpt_neox.final_layer_norm", x))


def bert_logits(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    """Of the one masked token in each row."""
    linear, norm = functools.partial(_linear, w), functools.partial(_norm, w, eps=1e-12)
    words = w["bert.embeddings.word_embeddings.weight"]
    x = words[tokens] + w["bert.embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x = norm("bert.embeddings.LayerNorm", x + w["bert.embeddings.token_type_embeddings.weight"][0])
    seen = (tokens != BERT_PAD)[:, None, None]
    for number in range(model.layers):
        at = f"bert.encoder.layer.{number}"
        query, key, value = (
            linear(f"{at}.attention.self.{name}", x).reshape(*tokens.shape, model.heads, -1)
            for name in ("query", "key", "value")
        )
        x += linear(f"{at}.attention.output.dense", _attend(query, key, value, seen))
        x = norm(f"{at}.attention.output.LayerNorm", x)
        x += linear(f"{at}.output.dense", _gelu(linear(f"{at}.intermediate.dense", x)))
        x = norm(f"{at}.output.LayerNorm", x)
    x = jnp.sum(x, axis=1, where=(tokens == BERT_MASK)[..., None])
    x = _gelu(linear("cls.predictions.transform.dense", x))
    return product(norm("cls.predictions.transform.LayerNorm", x), words.T) + w[_BERT_BIAS]


_BERT_BIAS = "cls.predictions.bias"
_bert = functools.partial(
    Published,
    logits=bert_logits,
    unused=("pooler", "seq_relationship"),
    vocabulary_tensors=("bert.embeddings.word_embeddings.weight", _BERT_BIAS),
)
_pythia = functools.partial(
    Published,
    layers=6,
    logits=pythia_logits,
    unused=("attention.bias", "masked_bias", "inv_freq"),
    vocabulary_tensors=("gpt_neox.embed_in.weight", "embed_out.weight"),
)


def _weight_file(repository: str, revision: str, checksum: str) -> HubFile:
    return HubFile(repository, revision, "model.safetensors", checksum)


BERT_TINY = _bert(
    "BERT-Tiny",
    _weight_file(
        "google/bert_uncased_L-2_H-128_A-2",
        "30b0a37ccaaa32f332884b96992754e246e48c5f",
        "7fb69ad9f6866d8983183c930e33828f326470bf6ad8bbb2ad4ed957a92e9414",
    ),
    layers=2,
    heads=2,
)
BERT_BASE = _bert(
    "BERT-Base",
    _weight_file(
        "google-bert/bert-base-uncased",
        "86b5e0934494bd15c9632b12f734a8a67f723594",
        "68d45e234eb4a928074dfd868cead0219ab85354cc53d20e772753c6bb9169d3",
    ),
    layers=12,
    heads=12,
)
PYTHIA_14M = _pythia(
    "Pythia-14M",
    _weight_file(
        "EleutherAI/pythia-14m",
        "cf967c0a9a04383db6f7b1108d86b2962634b4ac",
        "116a02532db461f91386a5b20f942ff2c8d4de7341e21b55caafc3d7b25f49a1",
    ),
    heads=4,
)
PYTHIA_70M = _pythia(
    "Pythia-70M",
    _weight_file(
        "EleutherAI/pythia-70m",
        "a39f36b100fe8a5377810d56c3f4789b9c53ac42",
        "ebfa4e2f18696ebd83716a0d39fe2c025f2ff8483f72a83ca59c475692fc9d15",
    ),
    heads=8,
)
