"""The built-in tasks and suites."""

from functools import partial

from metaopt.tasks import analytic, datasets, generated, published
from metaopt.tasks import models as m
from metaopt.tasks.analytic import Analytic
from metaopt.tasks.losses import cross_entropy, negative_elbo, reconstruction, squared_error
from metaopt.tasks.real import catalog as real
from metaopt.tasks.sampled import catalog as sampled
from metaopt.tasks.supervised import Supervised

BuiltIn = Analytic | real.RealTask
_Table = dict[str, BuiltIn]

_manual = partial(datasets.ascii_text, "python_manual", datasets.python_manual)
_source = partial(datasets.ascii_text, "python_source", datasets.python_source)
_classify = partial(Supervised, loss=cross_entropy)
_regress = partial(Supervised, loss=squared_error)
_reconstruct = partial(Supervised, loss=reconstruction)

_META_TRAIN: _Table = {
    "quadratic": Analytic(analytic.quadratic, 32),
    "linear_regression": _regress(generated.LINEAR, m.mlp, batch_size=32),
    "digits_mlp": _classify(datasets.DIGITS, partial(m.mlp, hidden=(32,))),
    "mixture_mlp": _classify(generated.MIXTURE, partial(m.mlp, hidden=(48, 48))),
    "teacher_mlp": _regress(generated.teacher(10, 16, 4), partial(m.mlp, hidden=(32, 32, 32))),
    "teacher_residual": _classify(
        generated.teacher(11, 24, 10, classify=True), partial(m.residual_mlp, size=24, blocks=2)
    ),
    "china_autoencoder": _reconstruct(
        datasets.patches("china", 4), partial(m.autoencoder, hidden=(32,), code=16), batch_size=32
    ),
    "china_pixels": _regress(
        datasets.pixels("china"), partial(m.fourier_mlp, hidden=(32, 32)), batch_size=128
    ),
    "digits_convnet": _classify(
        datasets.JITTERED_DIGITS, partial(m.convnet, channels=(8, 16)), batch_size=16
    ),
    "manual_window_mlp": _classify(
        _manual(4), partial(m.window_mlp, size=12, hidden=(48,)), batch_size=128
    ),
    "manual_transformer": _classify(
        _manual(12),
        partial(m.transformer, size=24, blocks=1, heads=2, embedding_stddev=0.1),
        batch_size=12,
    ),
    "markov_gru": _classify(generated.MARKOV, partial(m.gru, size=24), batch_size=12),
    "ratings_embedding": _regress(generated.RATINGS, partial(m.factorization, rows=96, size=8)),
}

_META_VALID = {
    "spirals_mlp": _classify(
        generated.SPIRALS, partial(m.mlp, hidden=(48, 48, 48)), batch_size=128
    ),
    "digits_autoencoder": _reconstruct(
        datasets.DIGITS, partial(m.autoencoder, hidden=(64, 32), code=8)
    ),
    "mixture_residual": _classify(generated.MIXTURE, partial(m.residual_mlp, size=32, blocks=2)),
    "teacher_wide_mlp": _regress(generated.teacher(12, 48, 8), partial(m.mlp, hidden=(96, 96))),
    "markov_transformer": _classify(
        generated.MARKOV, partial(m.transformer, size=32, blocks=2, heads=2), batch_size=16
    ),
    "manual_gru": _classify(_manual(16), partial(m.gru, size=48), batch_size=16),
}

_HELD_OUT = {
    "friedman_mlp": _regress(generated.FRIEDMAN, partial(m.mlp, hidden=(64, 64))),
    "shapes_mlp": _classify(generated.SHAPES, partial(m.mlp, hidden=(96, 64)), batch_size=128),
    "shapes_convnet": _classify(
        generated.SHAPES, partial(m.convnet, channels=(8, 16), head=(32,)), batch_size=32
    ),
    "shapes_resnet": _classify(
        generated.SHAPES, partial(m.resnet, channels=(8, 16)), batch_size=24
    ),
    "shapes_vit": _classify(
        generated.SHAPES, partial(m.vit, patch=4, size=32, blocks=1, heads=2), batch_size=24
    ),
    "shapes_mixer": _classify(
        generated.SHAPES, partial(m.mixer, patch=4, size=32, blocks=1), batch_size=24
    ),
    "flower_autoencoder": _reconstruct(
        datasets.patches("flower", 6), partial(m.autoencoder, hidden=(64, 48), code=24)
    ),
    "flower_vae": Supervised(
        datasets.patches("flower", 6), partial(m.vae, hidden=64, code=8), negative_elbo
    ),
    "flower_pixels": _regress(
        datasets.pixels("flower"), partial(m.fourier_mlp, hidden=(64, 64, 64)), batch_size=256
    ),
    "sorting_transformer": _classify(
        generated.SORTING,
        partial(m.transformer, size=32, blocks=1, heads=2, causal=False),
        batch_size=16,
    ),
    "source_lstm": _classify(_source(16), partial(m.lstm, size=48), batch_size=16),
    "source_transformer": _classify(
        _source(24),
        partial(m.transformer, size=64, blocks=2, heads=2, embedding_stddev=0.02),
        batch_size=8,
    ),
}

_LARGE = {
    "fashion_convnet": _classify(
        published.FASHION, partial(m.convnet, channels=(32, 64), head=(256,)), batch_size=128
    ),
    "mnist_autoencoder": _reconstruct(
        published.MNIST, partial(m.autoencoder, hidden=(1000, 500, 250), code=30), batch_size=256
    ),
    "cifar10_resnet": _classify(
        published.CIFAR10, partial(m.resnet, channels=(64, 128, 256), blocks=2), batch_size=128
    ),
    "cifar10_vit": _classify(
        published.CIFAR10, partial(m.vit, patch=4, size=192, blocks=6, heads=3), batch_size=128
    ),
    "shakespeare_lstm": _classify(published.shakespeare(128), partial(m.lstm, size=512)),
    "shakespeare_transformer": _classify(
        published.shakespeare(256),
        partial(m.transformer, size=384, blocks=6, heads=6, embedding_stddev=0.02),
    ),
}

_OTHERS: _Table = {
    "fashion8_mlp32": _classify(
        published.FASHION8, partial(m.mlp, hidden=(32,)), batch_size=128, varied=False
    ),
    "fashion_mlp128": _classify(published.FASHION, partial(m.mlp, hidden=(128,)), batch_size=128),
    "mnist_mlp128": _classify(published.MNIST, partial(m.mlp, hidden=(128,)), batch_size=128),
    "digits_dropout_mlp": _classify(datasets.DIGITS, partial(m.mlp, hidden=(64, 64), dropout=0.2)),
    "cancer_logistic": _classify(datasets.CANCER, m.mlp, batch_size=32),
    "wine_mlp": _classify(datasets.WINE, partial(m.mlp, hidden=(16,)), batch_size=16),
    "diabetes_mlp": _regress(datasets.DIABETES, partial(m.mlp, hidden=(32,)), batch_size=32),
    "rosenbrock": Analytic(analytic.rosenbrock, 8),
    "rastrigin": Analytic(analytic.rastrigin, 16),
    "ackley": Analytic(analytic.ackley, 16),
}

TASKS: _Table = {
    **_META_TRAIN,
    **sampled.FAMILIES,
    **sampled.MORE_SCARCE,
    **sampled.EVERY_KIND,
    **_META_VALID,
    **_HELD_OUT,
    **real.TASKS,
    **_LARGE,
    **_OTHERS,
}

SUITES = {
    "quick": ("digits_mlp", "teacher_mlp", "china_autoencoder"),
    "meta_train": tuple(_META_TRAIN),
    "meta_valid": tuple(_META_VALID),
    "held_out": tuple(_HELD_OUT),
    "large": tuple(_LARGE),
    **{name[:-2]: members for name, members in real.SUITES.items() if name.endswith("@1")},
}
VERSIONS = {f"{name}@1": members for name, members in SUITES.items()}
"""A suite's tasks never change, so a name without a version stays version 1."""
VERSIONS |= {"meta_train@2": tuple(sampled.FAMILIES), "meta_train@3": tuple(sampled.EVERY_KIND)}
VERSIONS |= real.SUITES

PURPOSES = {
    "quick@1": "For trying things",
    "meta_train@1": "For meta-training",
    "meta_train@2": "For meta-training by validation loss, in three regimes",
    "meta_train@3": "For meta-training on every kind of training",
    "meta_valid@1": "For choosing designs and checkpoints",
    "held_out@1": "For final figures only",
    "large@1": "Published data sets, for accelerators",
    "real_valid@1": "Short supervised runs, now part of real_valid@2",
    "real_test@1": "Short supervised runs, now part of real_valid@2",
    "real_valid@2": "Every kind of training, for choosing designs",
    "real_test@2": "Every kind of training, for final figures only",
    "ladder@1": "One language model, by width, depth, batch and steps",
    "large_fine_tuning@1": "Published models of over 60M parameters",
    "reproductions@1": "Settings that have published figures",
}

# Tracing every model would make `metaopt list` take seconds, so a test checks these instead.
PARAMETERS = {
    "quadratic": 32, "linear_regression": 264, "digits_mlp": 2_410, "mixture_mlp": 3_752,
    "teacher_mlp": 2_788, "teacher_residual": 5_746, "china_autoencoder": 4_224,
    "china_pixels": 2_211, "digits_convnet": 2_698, "manual_window_mlp": 8_208,
    "manual_transformer": 9_840, "markov_gru": 3_256, "ratings_embedding": 1_536,
    "plentiful_characters": 15_264, "plentiful_words": 17_584, "plentiful_gru": 3_256,
    "plentiful_images": 6_218, "plentiful_table": 3_044, "plentiful_low_rank": 336,
    "scarce_characters": 15_264, "scarce_images": 6_218, "scarce_classes": 4_328,
    "scarce_table": 3_985, "scarce_ratings": 6_144, "tuned_task": 15_264, "tuned_domain": 15_264,
    "tuned_task_lora": 1_792, "tuned_domain_lora": 1_792, "tuned_images": 6_218,
    "long_table": 866, "long_classes": 1_208, "scarce_digits": 8_970, "noisy_table": 3_985,
    "noisy_ratings": 12_288,
    "any_characters": 15_264, "any_words": 17_584, "any_gru": 3_256, "any_images": 6_218,
    "any_table": 3_044, "any_low_rank": 336, "any_deep": 13_748, "any_scarce_images": 6_218,
    "any_scarce_digits": 4_810, "any_scarce_table": 3_985, "any_scarce_ratings": 12_288,
    "any_tuned_task": 15_264, "any_tuned_domain": 15_264, "any_tuned_images": 6_218,
    "any_tuned_lora": 1_792, "any_augmented": 3_466, "any_flow": 6_523, "any_contrastive": 3_793,
    "any_physics": 609, "any_exact_table": 1_282, "any_pendulum": 739, "any_long_classes": 1_208,
    "any_long_characters": 5_632, "any_large_batch": 5_632,
    "spirals_mlp": 5_044, "digits_autoencoder": 13_064, "mixture_residual": 9_512,
    "teacher_wide_mlp": 14_792, "markov_transformer": 18_384, "manual_gru": 17_520,
    "friedman_mlp": 4_929, "shapes_mlp": 31_530, "shapes_convnet": 9_802,
    "shapes_resnet": 6_114, "shapes_vit": 9_898, "shapes_mixer": 6_330,
    "flower_autoencoder": 22_628, "flower_vae": 15_612, "flower_pixels": 10_627,
    "sorting_transformer": 10_976, "source_lstm": 21_024, "source_transformer": 113_632,
    "wordnet_gpt": 114_144, "mnist_convnet": 105_866, "movielens_factors": 137_512,
    "bert_full": 814_208, "bert_lora": 36_864, "webster_gpt": 498_048, "fashion_resnet": 116_602,
    "speech_gru": 115_521, "fashion_low_rank": 100_744, "fashion_vit": 104_586, "ames_mlp": 113_153,
    "pythia_full": 1_976_320, "pythia_lora": 98_304,
    "fashion_augmented": 47_530, "fashion_flow": 125_745, "fashion_simclr": 80_065,
    "kovasznay_pinn": 7_347, "cart_pole_a2c": 9_347, "wordnet_long": 24_224,
    "wordnet_large_batch": 24_224, "foldoc_llama": 154_048, "genders_convnet": 141_059,
    "minilm_head": 3_555_088, "glyphs_augmented": 22_704, "glyphs_diffusion": 54_685,
    "smiles_masked": 46_992, "silicon_schnet": 11_297, "snake_a2c": 27_717, "german_long": 49_664,
    "flights_large_batch": 35_121, "cmudict_seq2seq": 99_642, "nci_graphs": 35_761,
    "ladder_centre": 106_816, "ladder_width_16": 8_272, "ladder_width_32": 28_832,
    "ladder_width_128": 410_240, "ladder_width_256": 1_606_912, "ladder_depth_1": 57_536,
    "ladder_depth_4": 205_376, "ladder_depth_8": 402_496, "ladder_batch_2": 106_816,
    "ladder_batch_32": 106_816, "ladder_batch_128": 106_816, "ladder_steps_100": 106_816,
    "ladder_steps_2000": 106_816, "ladder_steps_10000": 106_816,
    "distilbert_full": 66_616_890, "distilgpt2_full": 81_150_720, "shakespeare_nanogpt": 804_096,
    "mnist1d_linear": 410, "mnist1d_mlp": 15_210, "mnist1d_cnn": 5_210, "mnist1d_gru": 5_134,
    "fashion_convnet": 824_458, "mnist_autoencoder": 2_837_314, "cifar10_resnet": 3_326_026,
    "cifar10_vit": 2_689_738, "shakespeare_lstm": 1_648_736,
    "shakespeare_transformer": 10_812_768, "fashion8_mlp32": 2_410, "fashion_mlp128": 101_770,
    "mnist_mlp128": 101_770, "digits_dropout_mlp": 8_970, "cancer_logistic": 62,
    "wine_mlp": 275, "diabetes_mlp": 385, "rosenbrock": 8, "rastrigin": 16, "ackley": 16,
}  # fmt: skip


def sources(name: str) -> tuple[str, str]:
    """The names of a task's data and of its model."""
    task = TASKS[name]
    if isinstance(task, Analytic):
        return "none", f"the {task.function.__name__} function"
    return task.dataset.name if isinstance(task, Supervised) else task.data_name, task.model_name


def listing() -> list[tuple[str, int, str, str]]:
    """Each task's name, number of parameters, data and model."""
    return [(name, PARAMETERS[name], *sources(name)) for name in TASKS]
