"""Weight files: safetensors, with the architecture and its options in the metadata."""

import dataclasses
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from metaopt._util import facts, files, trees
from metaopt._util.errors import MetaoptError, construct
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, settings
from metaopt.learned import registry, versions

FORMAT_VERSION = 1
FILE_NAME = "optimizer.safetensors"
PRETRAINED = versions.FILES[versions.NEWEST]
"""The weight file of the shipped optimizer's newest version."""
MOST_BYTES = 1 << 30


class Weights(NamedTuple):
    """What a weight file holds.

    Attributes:
        architecture: With its stored options.
        theta: The meta-parameters, as NumPy arrays.
        provenance: How they were made. A run records its recipe, seed, step, compute, data digests,
            hardware, versions and licence.

    Examples:
        >>> from metaopt import learned
        >>> architecture, theta, provenance = learned.read(learned.PRETRAINED)
        >>> optimizer = architecture.opt_fn(theta)
    """

    architecture: LearnedOptimizer
    theta: Tree
    provenance: dict[str, Any]


def stored_options(architecture: LearnedOptimizer) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(settings(architecture), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MetaoptError(
            f"The fields of {type(architecture).__name__} go into its weight file, so they must "
            f"be plain JSON values: {error}."
        ) from error


def save(
    path: files.PathLike,
    architecture: LearnedOptimizer,
    theta: Tree,
    provenance: dict[str, Any] | None = None,
) -> None:
    """Writes a weight file, whole or not at all.

    Args:
        path: The file, by custom ending in `.safetensors`.
        architecture: Its name and its fields are stored.
        theta: Its meta-parameters.
        provenance: Any JSON to keep with them.

    Examples:
        >>> import jax
        >>> from metaopt import learned
        >>> lopt = learned.get("learnable_sgd")
        >>> learned.save("sgd.safetensors", lopt, lopt.init(jax.random.key(0)), {"seed": 0})
        >>> learned.read("sgd.safetensors").provenance
        {'seed': 0}
    """
    files.write_atomically(path, serialize(architecture, theta, provenance))


def describe(architecture: LearnedOptimizer) -> dict[str, Any]:
    """Returns what a weight file says of its architecture."""
    name = registry.name_of(architecture)
    return {
        "architecture": name or type(architecture).__name__,
        "built_in": name is not None,
        "options": stored_options(architecture),
    }


def serialize(
    architecture: LearnedOptimizer, theta: Tree, provenance: dict[str, Any] | None = None
) -> bytes:
    """Returns the content of a weight file."""
    header = {"format_version": FORMAT_VERSION} | describe(architecture)
    header["provenance"] = provenance or {}
    metadata = {"metaopt": json.dumps(header, allow_nan=False)}
    tensors = {key: np.array(leaf, order="C") for key, leaf in trees.by_path(theta).items()}
    return safetensors.numpy.save(tensors, metadata)


def load(path: files.PathLike, architecture: Any = None, **options: Any) -> Optimizer:
    """The optimizer in a weight file, or in a run's folder.

    Args:
        path: The file or the folder. Where there is none of that name, `"pretrained"` is the
            shipped optimizer, and `"pretrained@1"` a version of it.
        architecture: For your own architecture, its class or an instance: a file never causes code
            to be imported.
        **options: Replace the architecture's stored options.

    Examples:
        >>> import jax
        >>> import metaopt
        >>> lopt = metaopt.learned.get("eigen")
        >>> metaopt.learned.save("start.safetensors", lopt, lopt.init(jax.random.key(0)))
        >>> tx = metaopt.load("start.safetensors", step_size=0.5).as_optax(num_steps=1000)
    """
    stored = read(path, architecture, **options)
    was_told = stored.provenance.get("always_told_epochs", False)
    return as_optimizer(stored.architecture, stored.theta, was_told)


def as_optimizer(
    architecture: LearnedOptimizer, theta: Tree, always_told_epochs: bool
) -> Optimizer:
    """It warns if it starts without the epochs that it has always had."""
    optimizer = architecture.opt_fn(theta)
    if always_told_epochs and reads_epochs(architecture):
        return optimizer._with_facts(facts.missed)
    return optimizer


def reads_epochs(architecture: LearnedOptimizer) -> bool:
    """Whether it has that option, and leaves it to the task."""
    return getattr(architecture, "epochs", 0) is None


def pretrained(
    weight_decay: float = 0.0,
    step_size: float = 1.0,
    *,
    epochs: float | None = None,
    fine_tuning: bool | None = None,
    version: int | None = None,
) -> Optimizer:
    """The shipped optimizer. It needs `num_steps`, and no tuning.

    Each matrix's momentum is whitened and orthogonalised. A small network sets each tensor's step
    size, decay, momentum and averaging, from its role and its statistics. It was meta-trained on
    validation loss, with plentiful data, with scarce data and in fine-tuning.

    Args:
        weight_decay: Beyond its own decay: at 1, a matrix shrinks by a factor of e over the run.
        step_size: Multiplies its steps.
        epochs: The passes over the training data in the whole run, if you know them.
        fine_tuning: Whether the weights are trained already. Default: a guess from the weights.
        version: By default the newest. A version's steps never change, so name one in an experiment
            that must repeat, and to go on from a saved optimizer state. Version 1 takes neither
            `epochs` nor `fine_tuning`. As a SPEC, it is `pretrained@1`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import metaopt
        >>> tx = metaopt.pretrained(epochs=3).as_optax(num_steps=1000)
        >>> params = jnp.ones(3)
        >>> updates, state = jax.jit(tx.update)(2 * params, tx.init(params), params)
        >>> bool((updates < 0).all())
        True

    References:
        Li, Preconditioned stochastic gradient descent, 2018.

        Jordan et al., Muon: an optimizer for hidden layers in neural networks, 2024.
    """
    version = versions.NEWEST if version is None else versions.checked(version)
    given = {"epochs": epochs, "fine_tuning": fine_tuning}
    stated = {name: value for name, value in given.items() if value is not None}
    if stated and version == 1:
        raise MetaoptError(f"Version 1 of pretrained cannot use {' or '.join(stated)}.")
    options = {"weight_decay": weight_decay, "step_size": step_size} | stated
    stored = read_file(versions.FILES[version], None, options)
    return stored.architecture.opt_fn(stored.theta)


def read(path: files.PathLike, architecture: Any = None, **options: Any) -> Weights:
    """The architecture, theta and provenance in a weight file, or in a run's folder.

    Args:
        path: As for `load`. `learned.PRETRAINED` is the shipped optimizer's file.
        architecture: As for `load`.
        **options: As for `load`.

    Examples:
        >>> from metaopt import learned
        >>> learned.read(learned.PRETRAINED).provenance["recipe"]["estimator"]
        'full_es'
    """
    if str(path) == str(PRETRAINED) or (isinstance(path, str) and not os.path.exists(path)):
        return read_named(str(path), architecture, options)
    return read_file(files.expand(path), architecture, options)


def read_named(name: str, architecture: Any, options: dict[str, Any]) -> Weights:
    """The shipped optimizer's names come before a file or a folder of that name."""
    if versions.is_open(name):
        return versions.newest_that_fits(
            lambda version: read_file(versions.FILES[version], architecture, options)
        )
    return read_file(versions.file_named(name) or files.expand(name), architecture, options)


def read_file(path: Path, architecture: Any, options: dict[str, Any]) -> Weights:
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise MetaoptError(f"There is no weight file {path}.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise MetaoptError(f"{path} has {size:,} bytes; a weight file has at most {MOST_BYTES:,}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(path, file.metadata())
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise MetaoptError(
            f"{path} is cut, or is not a safetensors file ({error}). "
            "For published Flax weights, use `metaopt import`."
        ) from error
    built = _build(path, header, architecture, options)
    theta = fit(built, tensors, str(path))
    if isinstance(architecture, LearnedOptimizer):
        for key, value in stored_options(architecture).items():
            if header["options"].get(key, value) != value:
                message = f"{path} has {key}={header['options'][key]}, but is used with {value}."
                warnings.warn(message, stacklevel=1)
    return Weights(built, theta, header["provenance"])


def _header(path: Path, metadata: dict[str, str] | None) -> dict[str, Any]:
    try:
        header = dict(json.loads((metadata or {})["metaopt"]))
    except (KeyError, ValueError, TypeError, RecursionError) as error:
        raise MetaoptError(f"{path} is a safetensors file, but not a metaopt optimizer.") from error
    files.check_version(path, header.get("format_version"), FORMAT_VERSION)
    kinds = {"architecture": str, "built_in": bool, "options": dict, "provenance": dict}
    for key, kind in kinds.items():
        if not isinstance(header.get(key), kind):
            raise MetaoptError(f"{path} is damaged: its metadata has no valid {key!r}.")
    return header


def _build(path: Path, header: dict[str, Any], given: Any, options: dict[str, Any]) -> Any:
    if isinstance(given, LearnedOptimizer):
        return construct(given.name, type(given), settings(given) | options) if options else given
    name = header["architecture"]
    # JSON has no tuples.
    stored = {k: tuple(v) if isinstance(v, list) else v for k, v in header["options"].items()}
    if given is not None:
        if not (isinstance(given, type) and issubclass(given, LearnedOptimizer)):
            raise MetaoptError(f"architecture must be a LearnedOptimizer class; got {given!r}.")
        return construct(name, given, (stored if dataclasses.is_dataclass(given) else {}) | options)
    if not header["built_in"]:
        raise MetaoptError(
            f"{path} holds your own architecture, {name}. Supply the class: "
            f"metaopt.load(path, architecture={name}), or the SPEC "
            f"{path}:architecture=my.py:{name}."
        )
    return registry.get(name, **stored | options)


def fit(architecture: LearnedOptimizer, tensors: dict[str, np.ndarray], source: str) -> Tree:
    """`tensors` as the architecture's theta, if they are exactly what it expects."""
    template = jax.eval_shape(lambda: architecture.init(jax.random.key(0)))
    expected = {key: leaf.shape for key, leaf in trees.by_path(template).items()}
    for key in sorted(expected.keys() | tensors.keys()):
        found = np.shape(tensors[key]) if key in tensors else None
        if found != expected.get(key):
            wanted, got = (
                "nothing" if x is None else f"shape {x}" for x in (expected.get(key), found)
            )
            raise MetaoptError(
                f"{source} does not fit {architecture.name}: at {key!r}, expected {wanted} and "
                f"found {got}."
            )
        if not np.isfinite(tensors[key]).all():
            raise MetaoptError(f"{source} holds NaN or infinity at {key!r}.")
    theta = trees.from_paths(template, tensors)
    return jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), theta, template)
