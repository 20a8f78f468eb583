"""The families of `meta_train@2`, by regime."""

from functools import partial
from typing import Any

from metaopt.layout import Layout
from metaopt.tasks import datasets, generated
from metaopt.tasks import models as m
from metaopt.tasks.losses import cross_entropy, squared_error
from metaopt.tasks.sampled import data
from metaopt.tasks.sampled.family import Sampled
from metaopt.tasks.sampled.starts import Start

_TRANSFORMER = partial(m.transformer, size=32, blocks=1, heads=2, embedding_stddev=0.1)

_text = partial(
    Sampled,
    model=_TRANSFORMER,
    loss=cross_entropy,
    batch_size=8,
    layout=Layout(embeddings=["symbols", "positions"], heads=["linear_3"]),
)
_images = partial(
    Sampled,
    model=partial(m.convnet, channels=(8, 16), head=(32,)),
    loss=cross_entropy,
    batch_size=24,
    layout=Layout(heads=["linear_1"]),
)
# Some families declare no layout, since many users do not.
_regress = partial(Sampled, loss=squared_error)
_WIDE_MLP = partial(m.wired_mlp, size=48, depth=2)

_SCARCE = 3.0, 100.0
_FINE_TUNING: dict[str, Any] = {
    "epochs": (0.2, 10.0),
    "fewest_steps": 25,
    "num_steps": 250,
    "rescaling": 30.0,
}

FAMILIES = {
    "plentiful_characters": _text(data.MANUAL),
    "plentiful_words": _text(
        data.WORDS, model=partial(_TRANSFORMER, size=24, embedding_stddev=0.05)
    ),
    "plentiful_gru": _text(generated.MARKOV, model=partial(m.gru, size=24), layout=None),
    "plentiful_images": _images(datasets.JITTERED_DIGITS),
    "plentiful_table": _regress(
        generated.teacher(22, 24, 4), partial(m.wired_mlp, size=32, depth=3), noise=(0.01, 0.5)
    ),
    "plentiful_low_rank": _regress(
        data.LOW_RANK,
        partial(m.low_rank, rank=8),
        batch_size=32,
        noise=(1e-4, 0.5),
        num_steps=1500,
        layout=Layout(heads=["linear"]),
    ),
    "scarce_characters": _text(data.MANUAL, epochs=(3.0, 40.0)),
    "scarce_images": _images(datasets.JITTERED_DIGITS, epochs=_SCARCE, noise=(0.003, 0.1)),
    "scarce_classes": Sampled(
        generated.teacher(23, 32, 8, classify=True),
        _WIDE_MLP,
        cross_entropy,
        epochs=_SCARCE,
        noise=(0.003, 0.2),
    ),
    "scarce_table": _regress(
        generated.teacher(24, 32, 1),
        _WIDE_MLP,
        epochs=_SCARCE,
        noise=(0.03, 0.7),
        layout=Layout(heads=["linear_2"]),
    ),
    "scarce_ratings": _regress(
        data.RATINGS,
        partial(m.factorization, rows=256, size=12),
        batch_size=512,
        epochs=(3.0, 30.0),
        noise=(0.2, 1.5),
        layout=Layout(embeddings=["left", "right"]),
    ),
    "tuned_task": _text(data.TWO_AHEAD, start=Start("text", "linear_3"), **_FINE_TUNING),
    "tuned_domain": _text(data.DESCRIPTIONS, start=Start("text", "linear_3"), **_FINE_TUNING),
    "tuned_lora": _text(
        data.DESCRIPTIONS, start=Start("text", "linear_3", lora_rank=4), layout=None, **_FINE_TUNING
    ),
    "tuned_images": _images(
        data.TRANSPOSED_DIGITS, start=Start("images", "linear_1", has_new_head=True), **_FINE_TUNING
    ),
}

PRETRAINING = {"text": "plentiful_characters", "images": "plentiful_images"}
"""The family whose model and data each start was trained with."""
