"""Generated data. `RandomState` draws it, because NumPy never changes that generator's stream."""

import functools

import numpy as np

from metaopt.tasks.datasets import Dataset, Splits, next_symbol_rows, split, standardize

_ROWS = 20_000


def _correlated(rng: np.random.RandomState, rows: int, size: int) -> np.ndarray:
    """Draws inputs with a decaying spectrum, as real ones have."""
    mixing = rng.randn(size, size) * np.arange(1, size + 1)[:, None] ** -0.6
    return standardize(rng.randn(rows, size) @ mixing)


def _teacher(seed: int, inputs: int, outputs: int, classify: bool, rows: int) -> Splits:
    rng = np.random.RandomState(seed)
    hidden = x = _correlated(rng, rows, inputs)
    for size in (24, 24):
        hidden = np.tanh(standardize(hidden @ rng.randn(hidden.shape[1], size)) + rng.randn(size))
    y = standardize(hidden @ rng.randn(24, outputs))
    return split({"x": x, "y": y.argmax(1).astype(np.int32) if classify else y})


def teacher(
    seed: int, inputs: int, outputs: int, classify: bool = False, rows: int = _ROWS
) -> Dataset:
    """The targets are the outputs of a fixed random network."""
    load = functools.partial(_teacher, seed, inputs, outputs, classify, rows)
    return Dataset(f"teacher{seed}", load, (inputs,), outputs)


def _linear() -> Splits:
    rng = np.random.RandomState(1)
    x = _correlated(rng, _ROWS, 32)
    y = standardize(x @ rng.randn(32, 8)) + 0.02 * rng.randn(_ROWS, 8)
    return split({"x": x, "y": y.astype(np.float32)})


def _mixture() -> Splits:
    rng = np.random.RandomState(2)
    cluster = rng.randint(160, size=_ROWS)
    x = rng.randn(160, 20)[cluster] + 0.7 * _correlated(rng, _ROWS, 20)
    return split({"x": standardize(x), "y": (cluster % 8).astype(np.int32)})


def _spirals() -> Splits:
    rng = np.random.RandomState(3)
    arm, radius = rng.randint(4, size=_ROWS), np.sqrt(rng.rand(_ROWS))
    angle = 9 * radius + np.pi / 2 * arm + 0.25 * rng.randn(_ROWS)
    x = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    return split({"x": standardize(x), "y": arm.astype(np.int32)})


def _friedman() -> Splits:
    """This is the first regression problem of Friedman (1991), without its noise."""
    x = np.random.RandomState(4).rand(_ROWS, 10)
    a, b, c, d, e = x.T[:5]
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return split({"x": x.astype(np.float32), "y": standardize(y[:, None])})


def _ratings() -> Splits:
    """Draws entries of a low-rank matrix, whose rows and columns occur by a power law."""
    rng = np.random.RandomState(5)
    pairs = np.unique((96 * rng.rand(3 * _ROWS, 2) ** 2).astype(np.int32), axis=0)
    left, right = rng.randn(2, 96, 6) * np.geomspace(1, 0.3, 6)
    y = (left[pairs[:, 0]] * right[pairs[:, 1]]).sum(1, keepdims=True)
    y = standardize(y) + 0.1 * rng.randn(*y.shape)
    return split({"x": pairs, "y": y.astype(np.float32)})


def _markov() -> Splits:
    """Each symbol depends on the two before it."""
    rng = np.random.RandomState(6)
    thresholds = rng.dirichlet(np.full(16, 0.08), (16, 16)).cumsum(-1)[..., :-1]
    chains = rng.randint(16, size=(_ROWS, 13))
    for at in range(2, 13):
        own = thresholds[chains[:, at - 2], chains[:, at - 1]]
        chains[:, at] = (rng.rand(_ROWS, 1) > own).sum(1)
    return next_symbol_rows(chains.reshape(-1), 12)


def _sorting() -> Splits:
    x = np.random.RandomState(7).randint(32, size=(2 * _ROWS, 12)).astype(np.int32)
    return split({"x": x, "y": np.sort(x, 1)})


@functools.cache
def _shapes() -> Splits:
    """Draws noisy 16x16 pictures of ten figures, at random places, sizes and angles."""
    rng = np.random.RandomState(8)
    label = rng.randint(10, size=_ROWS)
    shift, size, turn = rng.uniform(-0.25, 0.25, (2, _ROWS, 1, 1)), *rng.rand(2, _ROWS, 1, 1)
    axis = np.linspace(-1, 1, 16)
    u, v = axis[:, None] - shift[0], axis[None, :] - shift[1]
    lobes = np.array([0, 2, 3, 4, 5])[label % 5, None, None]
    outline = (0.45 + 0.2 * size) * (1 + 0.3 * np.cos(lobes * (np.arctan2(u, v) + 6.3 * turn)))
    depth = 8 * (outline - np.hypot(u, v))
    image = np.where(label[:, None, None] < 5, 0.5 + 0.5 * np.tanh(depth), np.exp(-(depth**2)))
    image = image * rng.uniform(0.5, 1, (_ROWS, 1, 1)) + 0.2 * rng.randn(*image.shape)
    return split({"x": image[..., None].astype(np.float32), "y": label.astype(np.int32)})


LINEAR = Dataset("linear", _linear, (32,), 8)
MIXTURE = Dataset("mixture", _mixture, (20,), 8)
SPIRALS = Dataset("spirals", _spirals, (2,), 4)
FRIEDMAN = Dataset("friedman", _friedman, (10,), 1)
RATINGS = Dataset("ratings", _ratings, (2,), 1, np.int32)
MARKOV = Dataset("markov", _markov, (12,), 16, np.int32)
SORTING = Dataset("sorting", _sorting, (12,), 32, np.int32)
SHAPES = Dataset("shapes", _shapes, (16, 16, 1), 10)
