"""A haiku model with state:  metaopt benchmark --tasks tasks/haiku_batch_norm.py:task"""

import functools

import haiku as hk
import jax
import optax
from sklearn.datasets import load_digits

import metaopt

x, y = load_digits(return_X_y=True)


@hk.transform_with_state
def model(x, training):
    norm = hk.BatchNorm(create_scale=True, create_offset=True, decay_rate=0.9)
    return hk.Linear(10)(jax.nn.relu(norm(hk.Linear(32)(x), training)))


def loss(params, state, batch, key, training=True):
    logits, state = model.apply(params, state, key, batch["x"], training)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean(), state


def metrics(params, state, batch, key):
    logits, _ = model.apply(params, state, key, batch["x"], False)
    return {"accuracy": (logits.argmax(-1) == batch["y"]).mean()}


task = metaopt.tasks.from_arrays(
    init=lambda key: model.init(key, x[:2].astype("float32"), True),
    loss=loss,
    eval_loss=functools.partial(loss, training=False),
    metrics=metrics,
    has_state=True,
    data={"x": x[:1500], "y": y[:1500]},
    valid={"x": x[1500:], "y": y[1500:]},
    classes={"y": 10},
)
