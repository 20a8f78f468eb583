"""An Equinox model on PyTorch loaders:  metaopt benchmark --tasks tasks/equinox_loader.py:task"""

import equinox as eqx
import jax
import optax
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

import metaopt

x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def loss(model, batch, key):
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(jax.vmap(model)(images), labels).mean()


task = metaopt.tasks.from_arrays(
    init=lambda key: eqx.nn.MLP(64, 10, width_size=32, depth=1, key=key),
    loss=loss,
    data=DataLoader(TensorDataset(x[:1500], y[:1500]), batch_size=64, shuffle=True),
    valid=DataLoader(TensorDataset(x[1500:], y[1500:]), batch_size=64),
    batch_size=64,
)
