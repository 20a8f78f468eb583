"""The table of the real tasks, the ladder and the published settings."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax

from metaopt._util.errors import check_count
from metaopt.layout import Layout
from metaopt.tasks import models as m
from metaopt.tasks.datasets import ASCII_SYMBOLS, Dataset
from metaopt.tasks.losses import cross_entropy, squared_error
from metaopt.tasks.real import (
    data,
    environments,
    images,
    mnist1d,
    models,
    molecules,
    nanogpt,
    physics,
    text,
    transformers,
)
from metaopt.tasks.real.fine_tuning import FineTuning, NewHead
from metaopt.tasks.real.nanogpt import NanoGPT
from metaopt.tasks.real.policy_gradient import PolicyGradient
from metaopt.tasks.supervised import Supervised

RealTask = Supervised | FineTuning | NewHead | PolicyGradient | NanoGPT
_AtScale = Callable[[int], RealTask]

_MOST_SCALE = 16
_LARGER_MODEL_FROM = 4
_LORA_RANK = 8
_NOUNS = "a noun's definition in WordNet; target its category, as a masked word"
_SUBWORDS = "Webster's dictionary; target the next subword"


def _from_scratch(
    dataset: Dataset | Callable[[float], Dataset],
    model: Callable[..., object],
    loss: Callable[..., object],
    layout: Layout,
    batch_size: int,
    steps: int,
    room: float = 1.0,
) -> Callable[[int], Supervised]:
    """The task as a function of the scale, with which its widths grow.

    The batch and the steps each grow up to `room` times. Beyond that, the data would run out, and
    the task would leave its regime.
    """

    def at(scale: int) -> Supervised:
        growth = min(scale, room)
        rows = dataset if isinstance(dataset, Dataset) else dataset(growth**2)
        batch, num_steps = round(batch_size * growth), round(steps * growth)
        return Supervised(
            rows, model, loss, batch, varied=False, width=scale, num_steps=num_steps, layout=layout
        )

    return at


def _bert(scale: int, lora_rank: int | None = None) -> FineTuning:
    growth = min(scale, 4)
    return FineTuning(
        transformers.BERT_BASE if scale >= _LARGER_MODEL_FROM else transformers.BERT_TINY,
        "wordnet",
        _NOUNS,
        partial(text.noun_categories, 1024 * growth**2),
        vocabulary=3072 * growth,
        batch_size=32 * growth,
        num_steps=100 * growth,
        lora_rank=lora_rank,
    )


def _pythia(scale: int, lora_rank: int | None = None) -> FineTuning:
    growth = min(scale, 8)
    return FineTuning(
        transformers.PYTHIA_70M if scale >= _LARGER_MODEL_FROM else transformers.PYTHIA_14M,
        "webster",
        _SUBWORDS,
        partial(text.webster_after_jargon, 2000 * growth**2),
        vocabulary=3072 * growth,
        batch_size=8 * growth,
        num_steps=60 * growth,
        lora_rank=lora_rank,
    )


def _minilm(scale: int) -> NewHead:
    about = "a definition in FOLDOC; target its subject"
    return NewHead(
        transformers.MINILM,
        "foldoc",
        about,
        text.foldoc_subjects,
        batch_size=16,
        num_steps=80,
        blocks=min(2 * scale, transformers.MINILM.layers),
    )


def _policy_gradient(
    environment: environments.Environment, activation: Callable[[jax.Array], jax.Array], steps: int
) -> _AtScale:
    return lambda scale: PolicyGradient(
        environment, 64, 128 * scale, steps, activation, width=scale
    )


def _with_head(*embeddings: str) -> Layout:
    return Layout(embeddings=embeddings, heads=["head"])


_gpt = partial(m.transformer, size=64, blocks=2, heads=2, embedding_stddev=0.02)
_GPT_LAYOUT = Layout(embeddings=["symbols", "positions"], heads=["linear_6"])

_VALID_1: dict[str, _AtScale] = {
    "wordnet_gpt": _from_scratch(
        text.wordnet_characters(),
        _gpt,
        models.token_loss,
        _GPT_LAYOUT,
        batch_size=16,
        steps=1000,
        room=3,
    ),
    "mnist_convnet": _from_scratch(
        data.mnist(),
        partial(m.convnet, channels=(16, 32), head=(64,)),
        cross_entropy,
        Layout(heads=["linear"]),
        batch_size=64,
        steps=400,
    ),
    "movielens_factors": _from_scratch(
        data.movielens(),
        partial(models.recommender, users=data.USERS, items=data.MOVIES, size=32),
        squared_error,
        Layout(embeddings=["user_embedding", "item_embedding"]),
        batch_size=2048,
        steps=400,
    ),
    "bert_full": _bert,
    "bert_lora": partial(_bert, lora_rank=_LORA_RANK),
}

_TEST_1: dict[str, _AtScale] = {
    "webster_gpt": _from_scratch(
        lambda share: text.webster_subwords(round(10_000 * share)),
        _gpt,
        models.token_loss,
        _GPT_LAYOUT,
        batch_size=16,
        steps=500,
        room=4,
    ),
    "fashion_resnet": _from_scratch(
        data.fashion(),
        # Batch norm's statistics would not fit averaged weights, such as schedule-free AdamW's.
        partial(m.resnet, channels=(16, 32, 64), norm="layer"),
        cross_entropy,
        Layout(heads=["linear"]),
        batch_size=64,
        steps=250,
        room=1.75,
    ),
    "speech_gru": _from_scratch(
        data.speech(),
        partial(models.denoiser, size=128),
        models.pair_error,
        Layout(heads=["linear_1"]),
        batch_size=16,
        steps=250,
    ),
    "fashion_low_rank": _from_scratch(
        data.fashion_halves(),
        partial(models.reduced_rank, rank=128),
        squared_error,
        Layout(heads=["linear"]),
        batch_size=128,
        steps=300,
    ),
    "fashion_vit": _from_scratch(
        lambda share: data.fashion(round(1000 * share)),
        partial(m.vit, patch=7, size=64, blocks=2, heads=2),
        cross_entropy,
        Layout(embeddings=["positions"], heads=["linear_7"]),
        batch_size=64,
        steps=250,
        room=7,
    ),
    "ames_mlp": _from_scratch(
        data.ames(),
        partial(m.mlp, hidden=(256, 128)),
        squared_error,
        Layout(heads=["linear"]),
        batch_size=128,
        steps=300,
    ),
    "pythia_full": _pythia,
    "pythia_lora": partial(_pythia, lora_rank=_LORA_RANK),
}

_MORE_VALID: dict[str, _AtScale] = {
    "fashion_augmented": _from_scratch(
        data.fashion(4000),
        partial(images.augmented_convnet, channels=(16, 32, 32), head=64),
        cross_entropy,
        Layout(heads=["linear"]),
        batch_size=128,
        steps=2000,
    ),
    "fashion_flow": _from_scratch(
        data.fashion(4000, "the velocity from noise to it"),
        partial(images.flow_transformer, patch=7, size=64, blocks=2, heads=2),
        models.pair_error,
        _with_head("positions"),
        batch_size=64,
        steps=1200,
    ),
    "fashion_simclr": _from_scratch(
        data.fashion(20_000, "another view of it"),
        partial(images.simclr, channels=(8, 16, 32), size=128),
        images.contrastive_loss,
        _with_head(),
        batch_size=128,
        steps=1500,
    ),
    "kovasznay_pinn": _from_scratch(
        physics.kovasznay_points(2**14),
        partial(physics.pinn, size=48, depth=4),
        physics.pinn_loss,
        _with_head(),
        batch_size=512,
        steps=5000,
    ),
    "cart_pole_a2c": _policy_gradient(environments.SwingUp(), jax.nn.tanh, steps=6000),
    "wordnet_long": _from_scratch(
        text.wordnet_characters(),
        partial(_gpt, size=32),
        models.token_loss,
        _GPT_LAYOUT,
        batch_size=4,
        steps=30_000,
    ),
    "wordnet_large_batch": _from_scratch(
        text.wordnet_characters(),
        partial(_gpt, size=32),
        models.token_loss,
        _GPT_LAYOUT,
        batch_size=512,
        steps=200,
    ),
}

_TEST_2: dict[str, _AtScale] = {
    "foldoc_llama": _from_scratch(
        text.foldoc_characters(64),
        partial(models.llama, size=64, blocks=3, heads=2),
        models.token_loss,
        _with_head("symbols"),
        batch_size=16,
        steps=1200,
    ),
    "genders_convnet": _from_scratch(
        text.german_genders(6000),
        partial(models.character_convnet, size=128, blocks=3),
        cross_entropy,
        _with_head("symbols", "positions"),
        batch_size=128,
        steps=800,
    ),
    "minilm_head": _minilm,
    "glyphs_augmented": _from_scratch(
        data.glyphs(3000, "its radical"),
        partial(images.augmented_convmixer, size=64, blocks=2),
        cross_entropy,
        _with_head(),
        batch_size=64,
        steps=3000,
    ),
    "glyphs_diffusion": _from_scratch(
        data.glyphs(4000, "the noise that was added"),
        partial(images.diffusion_unet, channels=12),
        models.pair_error,
        _with_head(),
        batch_size=32,
        steps=2500,
    ),
    "smiles_masked": _from_scratch(
        molecules.smiles(),
        partial(molecules.masked_encoder, size=48, blocks=2, heads=2),
        molecules.masked_loss,
        _with_head("symbols"),
        batch_size=32,
        steps=1500,
    ),
    "silicon_schnet": _from_scratch(
        physics.silicon_clusters(8192),
        partial(physics.schnet, size=32, blocks=3),
        physics.potential_loss,
        _with_head(),
        batch_size=32,
        steps=4500,
    ),
    "snake_a2c": _policy_gradient(environments.Snake(), jax.nn.relu, steps=2500),
    "german_long": _from_scratch(
        text.german_characters(16),
        partial(m.lstm, size=64),
        models.token_loss,
        Layout(embeddings=["symbols"], heads=["linear"]),
        batch_size=8,
        steps=16_000,
        room=2,
    ),
    "flights_large_batch": _from_scratch(
        data.flights(),
        partial(models.embedding_mlp, size=16, hidden=128),
        squared_error,
        _with_head("*_embedding"),
        batch_size=16_384,
        steps=400,
    ),
    "cmudict_seq2seq": _from_scratch(
        text.pronunciations(),
        partial(models.encoder_decoder, size=48, blocks=2, heads=2),
        models.padded_token_loss,
        _with_head("symbols", "letters", "positions"),
        batch_size=64,
        steps=1000,
    ),
    "nci_graphs": _from_scratch(
        molecules.polar_areas(),
        partial(molecules.graph_network, size=48, blocks=3),
        molecules.absolute_error,
        _with_head("symbols"),
        batch_size=64,
        steps=2500,
    ),
}

SCALABLE = _VALID_1 | _TEST_1 | _MORE_VALID | _TEST_2

KINDS = {
    "plentiful": (
        *("wordnet_gpt", "webster_gpt", "fashion_resnet", "speech_gru", "fashion_low_rank"),
        "foldoc_llama",
    ),
    "scarce": ("mnist_convnet", "movielens_factors", "fashion_vit", "ames_mlp", "genders_convnet"),
    "fine-tuning": ("bert_full", "bert_lora", "pythia_full", "pythia_lora", "minilm_head"),
    "augmented": ("fashion_augmented", "glyphs_augmented"),
    "diffusion or flow": ("fashion_flow", "glyphs_diffusion"),
    "self-supervised": ("fashion_simclr", "smiles_masked"),
    "scientific fit": ("kovasznay_pinn", "silicon_schnet"),
    "reinforcement": ("cart_pole_a2c", "snake_a2c"),
    "long run": ("wordnet_long", "german_long"),
    "large batch": ("wordnet_large_batch", "flights_large_batch"),
    "sequence to sequence": ("cmudict_seq2seq",),
    "graph regression": ("nci_graphs",),
}
"""The tasks of `real_valid@2` and `real_test@2`, by their kind of training."""

_CENTRE = NanoGPT(
    "webster",
    text.webster_characters,
    ASCII_SYMBOLS,
    text.CONTEXT,
    size=64,
    head_size=16,
    depth=2,
    batch_size=8,
    num_steps=500,
    axes=("width", "depth", "batch", "steps"),
)
_rung = partial(dataclasses.replace, _CENTRE)
_LADDER = {
    "ladder_centre": _CENTRE,
    **{f"ladder_width_{n}": _rung(size=n, axes=("width",)) for n in (16, 32, 128, 256)},
    **{f"ladder_depth_{n}": _rung(depth=n, axes=("depth",)) for n in (1, 4, 8)},
    **{f"ladder_batch_{n}": _rung(batch_size=n, axes=("batch",)) for n in (2, 32, 128)},
    **{f"ladder_steps_{n}": _rung(num_steps=n, axes=("steps",)) for n in (100, 2000, 10_000)},
}

_LARGE_FINE_TUNING = {
    "distilbert_full": FineTuning(
        transformers.DISTILBERT,
        "wordnet",
        _NOUNS,
        partial(text.noun_categories, 4096, held=256),
        batch_size=16,
        num_steps=40,
    ),
    "distilgpt2_full": FineTuning(
        transformers.DISTILGPT2,
        "webster",
        _SUBWORDS,
        partial(text.webster_after_jargon, 2000, text.gpt2_tokens, held=64),
        batch_size=4,
        num_steps=40,
        layout=nanogpt.LAYOUT,
    ),
}

_mnist1d = partial(
    Supervised,
    mnist1d.DATASET,
    loss=cross_entropy,
    batch_size=100,
    varied=False,
    num_steps=8000,
    layout=_with_head(),
)
_REPRODUCTIONS: dict[str, RealTask] = {
    "shakespeare_nanogpt": NanoGPT(
        "shakespeare",
        nanogpt.shakespeare,
        symbols=65,
        context=64,
        size=128,
        head_size=32,
        depth=4,
        batch_size=12,
        num_steps=2000,
        splits=("train", "valid"),
    ),
    "mnist1d_linear": _mnist1d(mnist1d.linear),
    "mnist1d_mlp": _mnist1d(partial(mnist1d.mlp, size=100)),
    "mnist1d_cnn": _mnist1d(partial(mnist1d.cnn, channels=25)),
    "mnist1d_gru": _mnist1d(partial(mnist1d.gru, size=6)),
}

TASKS: dict[str, RealTask] = {
    **{name: at(1) for name, at in SCALABLE.items()},
    **_LADDER,
    **_LARGE_FINE_TUNING,
    **_REPRODUCTIONS,
}

SUITES = {
    "real_valid@1": tuple(_VALID_1),
    "real_test@1": tuple(_TEST_1),
    "real_valid@2": (*_VALID_1, *_TEST_1, *_MORE_VALID),
    "real_test@2": tuple(_TEST_2),
    "ladder@1": tuple(_LADDER),
    "large_fine_tuning@1": tuple(_LARGE_FINE_TUNING),
    "reproductions@1": tuple(_REPRODUCTIONS),
}


def at_scale(name: str, scale: int) -> RealTask:
    """One of the `SCALABLE` tasks, enlarged."""
    check_count("scale", scale, _MOST_SCALE)
    return SCALABLE[name](scale)
