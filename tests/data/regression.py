"""A noisy regression by a small network, with and without test rows."""

import jax
import jax.numpy as jnp
import numpy as np

import metaopt

_rng = np.random.RandomState(0)


def _rows(count):
    x = _rng.randn(count, 3).astype("float32")
    return {"x": x, "y": np.float32(np.sin(x[:, 0]) + 0.1 * _rng.randn(count))}


def _init(key):
    draws = 0.5 * jax.random.normal(key, (4, 4))
    return {"w": draws[:3], "b": jnp.zeros(4), "out": draws[3:].T}


def _errors(params, batch):
    return (jnp.tanh(batch["x"] @ params["w"] + params["b"][None]) @ params["out"])[:, 0] - batch[
        "y"
    ]


_parts = {
    "init": _init,
    "loss": lambda params, batch, key: jnp.mean(_errors(params, batch) ** 2),
    "metrics": lambda params, batch, key: {"mae": jnp.mean(abs(_errors(params, batch)))},
    "data": _rows(64),
    "valid": _rows(32),
    "batch_size": 16,
}
task = metaopt.tasks.from_arrays(**_parts, test=_rows(32))
untested = metaopt.tasks.from_arrays(**_parts)
