"""The families of `meta_train@2`, by regime, and of `meta_train@3`, by kind of training."""

from dataclasses import replace
from functools import partial
from typing import Any

from metaopt.layout import Layout
from metaopt.tasks import datasets, generated
from metaopt.tasks import models as m
from metaopt.tasks.losses import cross_entropy, squared_error
from metaopt.tasks.real.images import contrastive_loss
from metaopt.tasks.real.models import pair_error
from metaopt.tasks.real.policy_gradient import PolicyGradient
from metaopt.tasks.sampled import data, kinds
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
    batch_size=32,
    # This is the hidden layer, which `meta_train@2` takes for the head. A suite never changes.
    layout=Layout(heads=["linear_1"]),
)
# Some families declare no layout, since many users do not.
_regress = partial(Sampled, loss=squared_error)
_WIDE_MLP = partial(m.wired_mlp, size=48, depth=2)

_SCARCE: dict[str, Any] = {"epochs": (3.0, 50.0)}
# Small models with many rows, so that a long run is cheap and need not repeat its data.
_LONG: dict[str, Any] = {
    "model": partial(m.wired_mlp, size=24, depth=2),
    "batch_size": 32,
    "epochs": (0.2, 60.0),
    "fewest_steps": 600,
    "num_steps": 10_000,
}
_MANY_ROWS = 400_000

_tuned = partial(_text, epochs=(0.2, 10.0), fewest_steps=30, num_steps=250)
_fully = partial(_tuned, start=Start("text", "linear_3"), rescaling=60.0)
_adapted = partial(_tuned, start=Start("text", "linear_3", lora_rank=4), rescaling=5.0, layout=None)

FAMILIES = {
    "plentiful_characters": _text(data.MANUAL, batch_size=16, num_steps=800),
    "plentiful_words": _text(
        data.WORDS, model=partial(_TRANSFORMER, size=24, embedding_stddev=0.05), batch_size=16
    ),
    "plentiful_gru": _text(
        generated.MARKOV, model=partial(m.gru, size=24), batch_size=16, layout=None
    ),
    "plentiful_images": _images(data.SHIFTED_DIGITS),
    "plentiful_table": _regress(
        generated.teacher(22, 24, 4, rows=100_000),
        partial(m.wired_mlp, size=32, depth=3),
        noise=(0.01, 0.5),
    ),
    "plentiful_low_rank": _regress(
        data.LOW_RANK,
        partial(m.low_rank, rank=8),
        batch_size=32,
        noise=(1e-4, 0.5),
        fewest_steps=40,
        num_steps=1500,
        layout=Layout(heads=["linear"]),
    ),
    "scarce_characters": _text(data.MANUAL, epochs=(3.0, 30.0), num_steps=500),
    "scarce_images": _images(data.SHIFTED_DIGITS, noise=(0.002, 0.1), **_SCARCE),
    "scarce_classes": Sampled(
        generated.teacher(23, 32, 8, classify=True),
        _WIDE_MLP,
        cross_entropy,
        noise=(0.003, 0.2),
        **_SCARCE,
    ),
    "scarce_table": _regress(
        generated.teacher(24, 32, 1),
        _WIDE_MLP,
        noise=(0.03, 0.7),
        layout=Layout(heads=["linear_2"]),
        **_SCARCE,
    ),
    "scarce_ratings": _regress(
        data.RATINGS,
        partial(m.factorization, rows=256, size=12),
        batch_size=512,
        epochs=(3.0, 30.0),
        noise=(0.3, 2.5),
        layout=Layout(embeddings=["left", "right"]),
    ),
    "long_table": _regress(
        generated.teacher(25, 8, 2, rows=_MANY_ROWS), noise=(0.003, 0.3), **_LONG
    ),
    "long_classes": Sampled(
        generated.teacher(26, 16, 8, classify=True, rows=_MANY_ROWS),
        loss=cross_entropy,
        noise=(0.001, 0.2),
        layout=Layout(heads=["linear_2"]),
        **_LONG,
    ),
    "tuned_task": _fully(data.TWO_AHEAD),
    "tuned_domain": _fully(data.DESCRIPTIONS),
    "tuned_images": _fully(
        data.TRANSPOSED_DIGITS,
        **_images.keywords,
        start=Start("images", "linear_1", has_new_head=True),
    ),
    "tuned_task_lora": _adapted(data.TWO_AHEAD),
    "tuned_domain_lora": _adapted(data.DESCRIPTIONS),
}

MORE_SCARCE = {
    "scarce_digits": Sampled(
        datasets.DIGITS,
        partial(m.wired_mlp, size=64, depth=2),
        cross_entropy,
        batch_size=32,
        epochs=(3.0, 30.0),
        noise=(0.001, 0.03),
    ),
    "noisy_table": replace(FAMILIES["scarce_table"], noise=(0.2, 1.0)),
    "noisy_ratings": replace(
        FAMILIES["scarce_ratings"],
        model=partial(m.factorization, rows=256, size=24),
        noise=(1.0, 3.0),
    ),
}
"""These are in no suite. Their classes are easy to tell apart, or their targets mostly noise."""

_MOST_RESCALING, _UNTOLD = 100.0, 0.6
_any = partial(Sampled, rescaling=_MOST_RESCALING, untold=_UNTOLD)
_NARROW = partial(_TRANSFORMER, size=16)
_CONVNET = Layout(heads=["linear"])


def _again(name: str, **changes: Any) -> Sampled:
    """Returns a family of `meta_train@2` that states less, and stores its weights at any scale."""
    family = (FAMILIES | MORE_SCARCE)[name]
    rescaling = family.rescaling if family.start else _MOST_RESCALING
    return replace(family, rescaling=rescaling, untold=_UNTOLD, **changes)


EVERY_KIND: dict[str, Sampled | PolicyGradient] = {
    "any_characters": _again("plentiful_characters"),
    "any_words": _again("plentiful_words"),
    "any_gru": _again("plentiful_gru"),
    "any_images": _again("plentiful_images", layout=_CONVNET),
    "any_table": _again("plentiful_table", num_steps=1500),
    "any_low_rank": _again("plentiful_low_rank"),
    "any_deep": _again(
        "plentiful_table", model=partial(m.residual_mlp, size=16, blocks=12), noise=(0.01, 0.2)
    ),
    "any_scarce_images": _again("scarce_images", layout=_CONVNET),
    "any_scarce_digits": _again("scarce_digits", model=partial(m.wired_mlp, size=64, depth=1)),
    "any_scarce_table": _again("noisy_table", noise=(0.1, 0.7)),
    "any_scarce_ratings": _again("noisy_ratings", noise=(0.5, 2.5)),
    "any_tuned_task": _again("tuned_task"),
    "any_tuned_domain": _again("tuned_domain"),
    "any_tuned_images": _again(
        "tuned_images", layout=_CONVNET, start=Start("images", "linear", has_new_head=True)
    ),
    "any_tuned_lora": _again("tuned_task_lora"),
    "any_augmented": _any(
        datasets.DIGITS,
        partial(kinds.augmented_mlp, size=32),
        cross_entropy,
        batch_size=32,
        epochs=(10.0, 100.0),
        fewest_steps=400,
        num_steps=2500,
    ),
    "any_flow": _any(
        datasets.patches("china", 3),
        partial(kinds.flow_mlp, size=32, blocks=2),
        pair_error,
        epochs=(3.0, 60.0),
        fewest_steps=400,
        num_steps=2000,
        layout=Layout(heads=["head"]),
    ),
    "any_contrastive": _any(
        datasets.DIGITS,
        partial(kinds.two_views, size=32),
        contrastive_loss,
        batch_size=32,
        epochs=(5.0, 40.0),
        fewest_steps=300,
        num_steps=1500,
    ),
    "any_physics": _any(
        data.SQUARE,
        partial(kinds.oscillator, size=16, depth=3),
        kinds.residual_error,
        epochs=(2.0, 100.0),
        fewest_steps=500,
        num_steps=5000,
    ),
    "any_exact_table": _any(
        generated.teacher(27, 4, 2),
        partial(m.wired_mlp, size=32, depth=2),
        squared_error,
        batch_size=256,
        epochs=(5.0, 100.0),
        fewest_steps=200,
        num_steps=2500,
    ),
    "any_pendulum": PolicyGradient(kinds.Pendulum(), size=16, batch_size=16, num_steps=400),
    "any_long_classes": _again("long_classes"),
    "any_long_characters": _again(
        "plentiful_characters", model=_NARROW, batch_size=4, fewest_steps=800, num_steps=4000
    ),
    "any_large_batch": _again(
        "plentiful_characters",
        model=_NARROW,
        batch_size=128,
        epochs=(0.3, 2.0),
        fewest_steps=50,
        num_steps=250,
    ),
}
"""The families of `meta_train@3`."""

PRETRAINING = {"text": "plentiful_characters", "images": "plentiful_images"}
"""The family whose model and data each start was trained with."""
