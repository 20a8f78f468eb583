"""The real tasks, each as a function of `scale`."""

from collections.abc import Callable
from functools import partial

from metaopt._util.errors import check_count
from metaopt.layout import Layout
from metaopt.tasks import models as m
from metaopt.tasks.datasets import Dataset
from metaopt.tasks.losses import cross_entropy, squared_error
from metaopt.tasks.real import data, models, text, transformers
from metaopt.tasks.real.fine_tuning import FineTuning
from metaopt.tasks.supervised import Supervised

RealTask = Supervised | FineTuning

_MOST_SCALE = 16
_LARGER_MODEL_FROM = 4
_LORA_RANK = 8


def _from_scratch(
    dataset: Dataset | Callable[[float], Dataset],
    model: Callable[..., object],
    loss: Callable[..., object],
    layout: Layout,
    batch_size: int,
    steps: int,
    room: float = 1.0,
) -> Callable[[int], Supervised]:
    """Widths grow with the scale. The batch and the steps each grow up to `room` times.

    Beyond that, the data would run out, and the task would leave its regime.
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
        "a noun's definition in WordNet; target its category, as a masked word",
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
        "Webster's dictionary; target the next subword",
        partial(text.webster_after_jargon, 2000 * growth**2),
        vocabulary=3072 * growth,
        batch_size=8 * growth,
        num_steps=60 * growth,
        lora_rank=lora_rank,
    )


_gpt = partial(m.transformer, size=64, blocks=2, heads=2, embedding_stddev=0.02)
_GPT_LAYOUT = Layout(embeddings=["symbols", "positions"], heads=["linear_6"])

VALID: dict[str, Callable[[int], RealTask]] = {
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
        Layout(heads=["linear_1"]),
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

TEST: dict[str, Callable[[int], RealTask]] = {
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
        models.spectral_error,
        Layout(heads=["linear_1"]),
        batch_size=16,
        steps=250,
    ),
    "fashion_low_rank": _from_scratch(
        data.fashion_halves(),
        partial(models.reduced_rank, rank=128),
        squared_error,
        Layout(heads=["linear_1"]),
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
        Layout(heads=["linear_2"]),
        batch_size=128,
        steps=300,
    ),
    "pythia_full": _pythia,
    "pythia_lora": partial(_pythia, lora_rank=_LORA_RANK),
}


def at_scale(name: str, scale: int) -> RealTask:
    check_count("scale", scale, _MOST_SCALE)
    return (VALID | TEST)[name](scale)
