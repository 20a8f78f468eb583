"""A Flax model with dropout:  metaopt benchmark --tasks tasks/flax_dropout.py:task"""

import functools

import flax.linen as nn
import optax
from sklearn.datasets import load_breast_cancer

import metaopt

x, y = load_breast_cancer(return_X_y=True)
x = ((x - x.mean(0)) / x.std(0)).astype("float32")


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        hidden = nn.Dropout(0.1, deterministic=not training)(nn.gelu(nn.Dense(32)(x)))
        return nn.Dense(2)(hidden)


def loss(params, batch, key, training=True):
    logits = Model().apply(params, batch["x"], training, rngs={"dropout": key})
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


task = metaopt.tasks.from_arrays(
    init=lambda key: Model().init(key, x[:1]),
    loss=loss,
    eval_loss=functools.partial(loss, training=False),
    data={"x": x[:450], "y": y[:450]},
    valid={"x": x[450:], "y": y[450:]},
    batch_size=32,
)
