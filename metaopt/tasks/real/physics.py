"""Two fits without noise: a physics-informed network, and a potential of energies and forces."""

from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from metaopt.tasks import layers
from metaopt.tasks.base import Metrics
from metaopt.tasks.datasets import Dataset, Splits
from metaopt.tasks.layers import Context
from metaopt.tasks.real.text import held_first

Field = Callable[[jax.Array], jax.Array]
"""A function from points (x, y) to the velocity and pressure (u, v, p) at each."""

_VISCOSITY = 1 / 40
_CORNER, _SIDES = np.array([-0.5, -0.5]), np.array([1.5, 2.0])

_ATOMS = 8
_BOND = 1.0, 1.35  # the least and the most, in units of Stillinger and Weber's sigma
_CUTOFF = 1.8
_RADIAL_CENTRES = np.linspace(0.9, 3.3, 17, dtype=np.float32)


def _linear(inputs: int, outputs: int, name: str | None = None) -> hk.Linear:
    """`layers.Linear` is arranged for first derivatives, and these models need higher ones."""
    return hk.Linear(outputs, w_init=layers.normal(inputs), name=name)


def kovasznay_flow(points: jax.Array) -> jax.Array:
    """Kovasznay's (1948) exact steady flow behind a grid, as a `Field`."""
    rate = float(0.5 / _VISCOSITY - np.hypot(0.5 / _VISCOSITY, 2 * np.pi))
    decay, phase = jnp.exp(rate * points[:, 0]), 2 * np.pi * points[:, 1]
    u, v = 1 - decay * jnp.cos(phase), rate / (2 * np.pi) * decay * jnp.sin(phase)
    return jnp.stack([u, v, (1 - decay**2) / 2], -1)


def navier_stokes_residuals(field: Field, points: jax.Array) -> jax.Array:
    """How far a steady flow misses the balance of momentum in x and y, and of mass."""

    def derivatives(axis: int) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
        step = jnp.zeros_like(points).at[:, axis].set(1)
        return jax.jvp(lambda at: jax.jvp(field, (at,), (step,)), (points,), (step,))

    ((flow, d_x), (_, d_xx)), ((_, d_y), (_, d_yy)) = derivatives(0), derivatives(1)
    transport = flow[:, :1] * d_x + flow[:, 1:2] * d_y - _VISCOSITY * (d_xx + d_yy)
    momentum = transport[:, 0] + d_x[:, 2], transport[:, 1] + d_y[:, 2]
    return jnp.stack([*momentum, d_x[:, 0] + d_y[:, 1]], -1)


def kovasznay_points(train_rows: int) -> Dataset:
    """Each row is a point inside the rectangle and a point on its edge."""

    def load() -> Splits:
        held, rng = 4096, np.random.RandomState(0)
        points = rng.rand(2 * held + train_rows, 2, 2)
        rows = np.arange(len(points))
        points[rows, 1, rows % 2] = rows // 2 % 2
        return held_first({"x": (_CORNER + _SIDES * points).astype(np.float32)}, held)

    about = "points in Kovasznay's flow; target the Navier-Stokes equations and the edge's velocity"
    return Dataset("kovasznay", load, (2, 2), 3, about=about)


def pinn(x: jax.Array, c: Context, size: int, depth: int) -> tuple[jax.Array, ...]:
    """A tanh network's residuals inside, and its velocity's errors on the edge and inside.

    The problem is that of Jin et al. (2021), by the method of Raissi et al. (2019).
    """
    size, (inside, edge) = c.scaled(size), x.swapaxes(0, 1)
    hidden = [_linear(inputs, size) for inputs in (2, *[size] * (depth - 1))]
    head = _linear(size, c.outputs, "head")

    def field(points: jax.Array) -> jax.Array:
        for layer in hidden:
            points = jnp.tanh(layer(points))
        return head(points)

    errors = [(field(points) - kovasznay_flow(points))[:, :2] for points in (edge, inside)]
    return navier_stokes_residuals(field, inside), *errors


def pinn_loss(output: tuple[jax.Array, ...], _: object) -> tuple[jax.Array, Metrics]:
    """The squared residuals and edge errors. The error inside is reported and never trained on."""
    residual, edge, inside = (jnp.mean(jnp.sum(part**2, -1)) for part in output)
    return residual + edge, {"squared_error": inside}


def _separations(positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The vectors and distances between atoms. An atom counts as far away from itself."""
    vectors = positions[:, None] - positions[:, :, None]
    far = 100 * jnp.eye(positions.shape[1], dtype=positions.dtype)[None]
    return vectors, jnp.sqrt(jnp.sum(vectors**2, -1) + far)


def stillinger_weber(positions: jax.Array) -> jax.Array:
    """The energy of each cluster of silicon, in the units of Stillinger and Weber (1985)."""
    vectors, r = _separations(positions)
    inverse_gap = 1 / jnp.minimum(r - _CUTOFF, -1e-3)  # whose exponential is 0 past the cutoff
    pairs = 7.049556277 * (0.6022245584 / r**4 - 1) * jnp.exp(inverse_gap)
    directions, reach = vectors / r[..., None], jnp.exp(1.2 * inverse_gap)
    cosines = jnp.sum(directions[:, :, :, None] * directions[:, :, None], -1)
    triples = 21 * reach[..., None] * reach[:, :, None] * (cosines + 1 / 3) ** 2
    return pairs.sum((1, 2)) / 2 + jnp.triu(triples, 1).sum((1, 2, 3))


def silicon_clusters(train_rows: int) -> Dataset:
    """A cluster grows by bonding each atom to an earlier one, where it comes too near to none."""

    def load() -> Splits:
        held, rng = 1024, np.random.RandomState(0)
        atoms = np.zeros((2 * held + train_rows, _ATOMS, 3))
        for count in range(1, _ATOMS):
            waiting = np.arange(len(atoms))
            while len(waiting):
                bonds = rng.uniform(-_BOND[1], _BOND[1], (len(waiting), 3))
                atoms[waiting, count] = (
                    atoms[waiting, rng.randint(count, size=len(waiting))] + bonds
                )
                gaps = np.linalg.norm(atoms[waiting, :count] - atoms[waiting, count, None], axis=-1)
                is_bonded = np.linalg.norm(bonds, axis=-1) < _BOND[1]
                waiting = waiting[~is_bonded | (gaps.min(1) < _BOND[0])]
        return held_first({"x": atoms.astype(np.float32)}, held)

    about = f"clusters of {_ATOMS} silicon atoms; target their Stillinger-Weber energy and forces"
    return Dataset("silicon", load, (_ATOMS, 3), 1, about=about)


def schnet(x: jax.Array, c: Context, size: int, blocks: int) -> tuple[jax.Array, jax.Array]:
    """The errors of the energies and forces that SchNet (Schütt et al., 2017) predicts."""
    size, spacing = c.scaled(size), float(_RADIAL_CENTRES[1] - _RADIAL_CENTRES[0])
    filters = [_linear(len(_RADIAL_CENTRES), size, "filter") for _ in range(blocks)]
    dense = [[_linear(size, size) for _ in range(3)] for _ in range(blocks)]
    head, first = _linear(size, 1, "head"), hk.get_parameter("atom", (size,), init=layers.normal(1))

    def energy_errors(positions: jax.Array) -> jax.Array:
        r = _separations(positions)[1][..., None]
        radial = jnp.exp(-0.5 * ((r - _RADIAL_CENTRES[None, None, None]) / spacing) ** 2)
        envelope = jnp.exp(-((r / _CUTOFF) ** 2))
        atoms = jnp.broadcast_to(first, (*positions.shape[:2], size))
        for radial_filter, (send, hidden, update) in zip(filters, dense, strict=True):
            messages = jnp.sum(envelope * radial_filter(radial) * send(atoms)[:, None], 2)
            atoms += update(jax.nn.silu(hidden(messages)))
        return head(atoms).sum((1, 2)) - stillinger_weber(positions)

    if hk.running_init():
        energy_errors(x)  # haiku must make the parameters outside the derivative
    errors, pull_back = jax.vjp(energy_errors, x)
    return errors, -pull_back(jnp.ones_like(errors))[0]


def potential_loss(output: tuple[jax.Array, jax.Array], _: object) -> tuple[jax.Array, Metrics]:
    """The squared errors of the energy of an atom and of the components of its force."""
    energies, forces = output
    loss = jnp.mean((energies / forces.shape[1]) ** 2) + jnp.mean(forces**2)
    return loss, {"force_error": jnp.mean(jnp.abs(forces))}
