"""Molecules from RDKit's data: as text for a masked model, and as graphs for a graph network."""

import re

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.tasks import layers
from metaopt.tasks.base import Metrics
from metaopt.tasks.datasets import ASCII_SYMBOLS, Dataset, Splits
from metaopt.tasks.layers import Context, Linear, layer_norm, table
from metaopt.tasks.real import corpora, models, text
from metaopt.tasks.real.sources import DebianData

_RDKIT = DebianData(
    "rdkit-data_202209.3-1_all.deb",
    "02f63aa6565d5636385de864253538efbbd35018",
    "/usr/share/RDKit/Data",
)
_WEHI_CHECKSUM = "ef14f29a583486042fe4fd8ed8d946aba20963dd3e9d756ea2e3f133f477bed9"
_NCI_CHECKSUM = "7c3dbaa546a317bcf8239e979d829b230b4d02b02cfe92ecffe5de2c8b222b7f"

_MOST_CHARACTERS = 48
_MASKED_SHARE = 0.15
_MOST_ATOMS = 24
_ATOMS = ("C", "N", "O", "S", "P", "F", "Cl", "Br", "I", "[N+]", "[O-]")
_BOND_ORDERS = {"=": 2, "#": 3}
_AREA_UNIT = 50  # square angstroms, which is near the mean


def smiles() -> Dataset:
    """The SMILES strings of a screening library's molecules. Symbol 0 is padding."""

    def load() -> Splits:
        lines = _RDKIT.read("Pains/test_data/wehi_mols.csv", _WEHI_CHECKSUM).decode().split()
        strings = corpora.shuffled(list(dict.fromkeys(line.split('"')[1] for line in lines)))
        codes = [text.ascii_codes([s])[:-1] for s in strings if len(s) <= _MOST_CHARACTERS]
        return text.held_first({"x": text.padded(codes, _MOST_CHARACTERS)}, held=1024)

    about = "a molecule as a SMILES string; target its masked characters"
    return Dataset("wehi", load, (_MOST_CHARACTERS,), ASCII_SYMBOLS, np.int32, about)


def masked_encoder(
    x: jax.Array, c: Context, size: int, blocks: int, heads: int
) -> tuple[jax.Array, jax.Array]:
    """The logits of symbols that are masked at random (Devlin et al., 2019), and those symbols."""
    is_masked = jax.random.bernoulli(hk.next_rng_key(), _MASKED_SHARE, x.shape) & (x > 0)
    size, targets, seen = c.scaled(size), jnp.where(is_masked, x, 0), (x > 0)[:, None, None]
    x = table("symbols", c.outputs + 1, size)[jnp.where(is_masked, c.outputs, x)]
    for _ in range(blocks):
        normed = layer_norm(x)
        x += models.attention(normed, normed, heads, seen, rotary=True)
        x += layers.feed_forward(layer_norm(x), c, 2 * size)
    return Linear(c.outputs, name="head")(layer_norm(x)), targets


def masked_loss(output: tuple[jax.Array, jax.Array], _: object) -> tuple[jax.Array, Metrics]:
    """The cross-entropy of the masked symbols."""
    return models.padded_token_loss(output[0], {"y": output[1]})


def graph(string: str) -> np.ndarray | None:
    """A SMILES string's matrix of bond orders, with each atom's type on the diagonal.

    The result is None for a molecule that is too large, is in pieces, or has a rare kind of atom.
    """
    matrix = np.zeros((_MOST_ATOMS, _MOST_ATOMS), np.int8)
    count, last, order = 0, -1, 1
    branches: list[int] = []
    rings: dict[str, tuple[int, int]] = {}
    for token in re.findall(r"\[.*?\]|Cl|Br|%\d\d|.", string):
        if token in _BOND_ORDERS:
            order = _BOND_ORDERS[token]
            continue
        if token == "(":
            branches.append(last)
        elif token == ")":
            last = branches.pop()
        elif token in rings:
            other, first_order = rings.pop(token)
            matrix[last, other] = matrix[other, last] = max(order, first_order)
        elif token[-1].isdigit():
            rings[token] = last, order
        elif token in _ATOMS and count < _MOST_ATOMS:
            if count:
                matrix[last, count] = matrix[count, last] = order
            matrix[count, count] = 1 + _ATOMS.index(token)
            count, last = count + 1, count
        else:
            return None
        order = 1
    return matrix


def polar_areas() -> Dataset:
    """The National Cancer Institute's molecules, with their polar areas (Ertl et al., 2000)."""

    def load() -> Splits:
        lines = _RDKIT.read("NCI/first_5k.tpsa.csv", _NCI_CHECKSUM).decode().splitlines()[1:]
        areas = corpora.shuffled(list(dict(line.split(",") for line in lines).items()))
        kept = [(x, float(area)) for string, area in areas if (x := graph(string)) is not None]
        y = np.array([[area / _AREA_UNIT] for _, area in kept], np.float32)
        return text.held_first({"x": np.stack([x for x, _ in kept]), "y": y}, held=640)

    about = "a molecule's atoms and bonds; target its polar surface area"
    return Dataset("nci", load, (_MOST_ATOMS, _MOST_ATOMS), 1, np.int8, about)


def graph_network(x: jax.Array, c: Context, size: int, blocks: int) -> jax.Array:
    """A network that passes messages along each order of bond (Gilmer et al., 2017)."""
    size, types = c.scaled(size), jnp.diagonal(x, axis1=1, axis2=2)
    orders = jnp.where(jnp.eye(x.shape[1], dtype=bool)[None], 0, x)
    atoms = table("symbols", 1 + len(_ATOMS), size)[types]
    bonds = [(orders == order).astype(atoms.dtype) for order in (1, 2, 3)]
    for _ in range(blocks):
        normed = layer_norm(atoms)
        messages = jnp.concatenate([normed, *(bond @ normed for bond in bonds)], -1)
        atoms += Linear(size)(c.activation(Linear(size)(messages)))
    shares = Linear(c.outputs, w_init=jnp.zeros, name="head")(atoms)
    return jnp.sum(shares, axis=1, where=types[..., None] > 0) / _MOST_ATOMS


def absolute_error(output: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, Metrics]:
    """The mean absolute error, which is the usual loss for a molecule's properties."""
    return jnp.mean(jnp.abs(output - batch["y"])), {}
