"""The built-in losses. Each maps a model's output and the batch to a loss and metrics."""

from typing import Any

import jax
import jax.numpy as jnp

from metaopt.tasks.base import Metrics

_VAE_PIXEL_STDDEV = 0.05


def cross_entropy(logits: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    labels = batch["y"]
    if labels.ndim == 2:  # a sequence model may predict only the last positions
        labels = labels[:, -logits.shape[1] :]
    logits, labels = logits.reshape(labels.size, -1), labels.ravel()
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    loss = -jnp.sum(targets * jax.nn.log_softmax(logits)) / labels.size
    return loss, {"accuracy": jnp.mean(logits.argmax(-1) == labels)}


def squared_error(output: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    error = output - batch["y"]
    return jnp.mean(error**2), {"absolute_error": jnp.mean(jnp.abs(error))}


def reconstruction(output: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    return squared_error(output, {"y": batch["x"].reshape(output.shape)})


def negative_elbo(output: Any, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    """The loss is per pixel, and leaves out the likelihood's constant."""
    decoded, divergence = output
    error, _ = reconstruction(decoded, batch)
    loss = error / (2 * _VAE_PIXEL_STDDEV**2) + divergence.mean() / decoded.shape[-1]
    return loss, {"divergence": divergence.mean()}
