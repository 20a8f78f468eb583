"""BERT, Pythia and GPT-2, as functions of their published weights."""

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

_ROTARY_BASE = 10_000
_MOST_POSITIONS = 32
BERT_WORDS = "bert.embeddings.word_embeddings.weight"


@dataclasses.dataclass(frozen=True)
class Published:
    """A transformer whose weights its authors have published."""

    name: str
    """The name by which it is known."""
    file: HubFile
    """The file of its weights."""
    layers: int
    """The number of its blocks."""
    heads: int
    """The number of attention heads in each block."""
    outputs: Callable[["Published", Weights, jax.Array], jax.Array]
    """The function from weights and tokens to logits, or to an embedding of each row."""
    unused: tuple[str, ...]
    """A tensor whose name holds one of these is dropped, since `outputs` does not read it."""
    vocabulary_tensors: tuple[str, ...]
    """The names of the tensors that have a row for each token."""
    renamed: tuple[tuple[str, str], ...] = ()
    """Each pair is a part of a published name, and what `outputs` calls it."""

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """The tensors in float32, with each matrix as (outputs, inputs)."""
        weights = {}
        for name, tensor in sorted(safetensors.numpy.load(self.file.read()).items()):
            if not any(part in name for part in self.unused):
                for published, ours in self.renamed:
                    name = name.replace(published, ours)
                rows = _MOST_POSITIONS if "position_embeddings" in name or "wpe" in name else None
                tensor = tensor.T if ".c_" in name else tensor  # GPT-2 stores its inputs first
                weights[name] = np.ascontiguousarray(tensor[:rows], np.float32)
        return weights


def _plus_bias(w: Weights, name: str, x: jax.Array) -> jax.Array:
    return x + (_for_each(w[f"{name}.bias"], x) if f"{name}.bias" in w else 0)


def _for_each(vector: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(x.ndim - 1))


def _linear(w: Weights, name: str, x: jax.Array) -> jax.Array:
    y = product(x, w[f"{name}.weight"].T)
    if f"{name}.lora_A.weight" in w:
        y += product(product(x, w[f"{name}.lora_A.weight"].T), w[f"{name}.lora_B.weight"].T)
    return _plus_bias(w, name, y)


def _norm(w: Weights, name: str, x: jax.Array, eps: float) -> jax.Array:
    normalised = jax.nn.standardize(x, epsilon=eps, algorithm="stable")  # type: ignore[call-arg]
    return _plus_bias(w, name, normalised * _for_each(w[f"{name}.weight"], x))


def attend(query: jax.Array, key: jax.Array, value: jax.Array, seen: jax.Array) -> jax.Array:
    """Attention to the keys that are `seen`. Each input is (batch, length, heads, size)."""
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / math.sqrt(query.shape[-1])
    attention = jax.nn.softmax(jnp.where(seen, logits, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", attention, value).reshape(*value.shape[:2], -1)


def _gelu(x: jax.Array) -> jax.Array:
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))


def rotate(x: jax.Array, share: float = 0.25) -> jax.Array:
    """The rotary embedding of positions (Su et al., 2021), applied to a `share` of each head."""
    half = int(x.shape[-1] * share) // 2
    angles = np.arange(x.shape[1])[:, None, None] * _ROTARY_BASE ** (-np.arange(half) / half)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    a, b, rest = jnp.split(x, [half, 2 * half], -1)

    def times(x: jax.Array, factors: np.ndarray) -> jax.Array:
        return x * jnp.expand_dims(factors, 0)

    turned = times(a, cos) - times(b, sin), times(b, cos) + times(a, sin)
    return jnp.concatenate([*turned, rest], -1)


def pythia_logits(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    """The logits of the token that follows each token."""
    linear, norm = functools.partial(_linear, w), functools.partial(_norm, w, eps=1e-5)
    x, seen = w["gpt_neox.embed_in.weight"][tokens], jnp.tri(tokens.shape[1], dtype=bool)
    for number in range(model.layers):
        at = f"gpt_neox.layers.{number}"
        mixed = linear(f"{at}.attention.query_key_value", norm(f"{at}.input_layernorm", x))
        query, key, value = jnp.split(mixed.reshape(*tokens.shape, model.heads, -1), 3, -1)
        attended = attend(rotate(query), rotate(key), value, seen)
        hidden = linear(f"{at}.mlp.dense_h_to_4h", norm(f"{at}.post_attention_layernorm", x))
        x += linear(f"{at}.attention.dense", attended)
        x += linear(f"{at}.mlp.dense_4h_to_h", _gelu(hidden))
    return linear("embed_out", norm("gpt_neox.final_layer_norm", x))


def gpt_logits(
    w: Weights,
    tokens: jax.Array,
    layers: int,
    heads: int,
    gelu: Callable[[jax.Array], jax.Array] = _gelu,
) -> jax.Array:
    """The logits of the token that follows each token, by GPT-2. Biases are optional."""
    linear, norm = functools.partial(_linear, w), functools.partial(_norm, w, eps=1e-5)
    x = w["wte.weight"][tokens] + w["wpe.weight"][None, : tokens.shape[1]]
    seen = jnp.tri(tokens.shape[1], dtype=bool)
    for at in (f"h.{number}" for number in range(layers)):
        mixed = linear(f"{at}.attn.c_attn", norm(f"{at}.ln_1", x))
        query, key, value = jnp.split(mixed.reshape(*tokens.shape, 3 * heads, -1), 3, -2)
        x += linear(f"{at}.attn.c_proj", attend(query, key, value, seen))
        x += linear(f"{at}.mlp.c_proj", gelu(linear(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x))))
    return linear("wte", norm("ln_f", x))


def _gpt2_logits(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    return gpt_logits(w, tokens, model.layers, model.heads, jax.nn.gelu)  # by tanh, as GPT-2's is


def _bert_states(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    linear, norm = functools.partial(_linear, w), functools.partial(_norm, w, eps=1e-12)
    x = w[BERT_WORDS][tokens]
    x += w["bert.embeddings.position_embeddings.weight"][: tokens.shape[1]][None]
    if (types := w.get("bert.embeddings.token_type_embeddings.weight")) is not None:
        x += _for_each(types[0], x)
    x = norm("bert.embeddings.LayerNorm", x)
    seen = (tokens != BERT_PAD)[:, None, None]
    for number in range(model.layers):
        at = f"bert.encoder.layer.{number}"
        query, key, value = (
            linear(f"{at}.attention.self.{name}", x).reshape(*tokens.shape, model.heads, -1)
            for name in ("query", "key", "value")
        )
        x += linear(f"{at}.attention.output.dense", attend(query, key, value, seen))
        x = norm(f"{at}.attention.output.LayerNorm", x)
        x += linear(f"{at}.output.dense", _gelu(linear(f"{at}.intermediate.dense", x)))
        x = norm(f"{at}.output.LayerNorm", x)
    return x


def bert_logits(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    """The logits of the one masked token in each row."""
    x = jnp.sum(_bert_states(model, w, tokens), axis=1, where=(tokens == BERT_MASK)[..., None])
    x = _gelu(_linear(w, "cls.predictions.transform.dense", x))
    x = _norm(w, "cls.predictions.transform.LayerNorm", x, eps=1e-12)
    return _plus_bias(w, "cls.predictions", product(x, w[BERT_WORDS].T))


def _sentence_embeddings(model: Published, w: Weights, tokens: jax.Array) -> jax.Array:
    return jnp.mean(_bert_states(model, w, tokens), axis=1, where=(tokens != BERT_PAD)[..., None])


_bert = functools.partial(
    Published,
    outputs=bert_logits,
    unused=("pooler", "seq_relationship"),
    vocabulary_tensors=(BERT_WORDS, "cls.predictions.bias"),
    renamed=((".gamma", ".weight"), (".beta", ".bias")),
)
_pythia = functools.partial(
    Published,
    layers=6,
    outputs=pythia_logits,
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
DISTILBERT = _bert(
    "DistilBERT",
    _weight_file(
        "distilbert/distilbert-base-uncased",
        "12040accade4e8a0f71eabdb258fecc2e7e948be",
        "5e3f1108e3cb34ee048634875d8482665b65ac713291a7e32396fb18f6ff0063",
    ),
    layers=6,
    heads=12,
    unused=("vocab_projector.weight",),
    renamed=(
        ("distilbert.", "bert."),
        ("transformer.", "encoder."),
        ("q_lin", "self.query"),
        ("k_lin", "self.key"),
        ("v_lin", "self.value"),
        ("out_lin", "output.dense"),
        ("sa_layer_norm", "attention.output.LayerNorm"),
        ("ffn.lin1", "intermediate.dense"),
        ("ffn.lin2", "output.dense"),
        ("output_layer_norm", "output.LayerNorm"),
        ("vocab_transform", "cls.predictions.transform.dense"),
        ("vocab_layer_norm", "cls.predictions.transform.LayerNorm"),
        ("vocab_projector", "cls.predictions"),
    ),
)
DISTILGPT2 = Published(
    "DistilGPT2",
    _weight_file(
        "distilbert/distilgpt2",
        "2290a62682d06624634c1f46a6ad5be0f47f38aa",
        "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
    ),
    layers=6,
    heads=12,
    outputs=_gpt2_logits,
    unused=(".attn.bias", "masked_bias", "lm_head"),
    vocabulary_tensors=("wte.weight",),
    renamed=(("transformer.", ""),),
)
MINILM = Published(
    "MiniLM-L6",
    _weight_file(
        "sentence-transformers/all-MiniLM-L6-v2",
        "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
        "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db",
    ),
    layers=6,
    heads=12,
    outputs=_sentence_embeddings,
    unused=("pooler", "position_ids"),
    vocabulary_tensors=(BERT_WORDS,),
    renamed=(("embeddings.", "bert.embeddings."), ("_bert.", "_"), ("encoder.", "bert.encoder.")),
)
