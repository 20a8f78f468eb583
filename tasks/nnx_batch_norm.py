"""An NNX model with batch norm:  metaopt benchmark --tasks tasks/nnx_batch_norm.py:task"""

import optax
from flax import nnx
from sklearn.datasets import load_digits

import metaopt

x, y = load_digits(return_X_y=True)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 10, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"]).mean()


task = metaopt.tasks.from_arrays(
    init=lambda key: Model(nnx.Rngs(key)),
    loss=loss,
    data={"x": x[:1500], "y": y[:1500]},
    valid={"x": x[1500:], "y": y[1500:]},
)
