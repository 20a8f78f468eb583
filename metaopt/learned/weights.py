"""Weight files: safetensors, with the architecture and its options in the metadata."""

import dataclasses
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError, construct
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer, settings
from metaopt.learned import registry

FORMAT_VERSION = 1
FILE_NAME = "optimizer.safetensors"
VERSIONS = {1: Path(__file__).with_name("pretrained.safetensors")}
"""The weight file of each version of the shipped optimizer. A version's steps never change."""
PRETRAINED = VERSIONS[max(VERSIONS)]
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
    name = registry.name_of(architecture)
    header = {
        "format_version": FORMAT_VERSION,
        "architecture": name or type(architecture).__name__,
        "built_in": name is not None,
        "options": stored_options(architecture),
        "provenance": provenance or {},
    }
    metadata = {"metaopt": json.dumps(header, allow_nan=False)}
    tensors = {key: np.array(leaf, order="C") for key, leaf in trees.by_path(theta).items()}
    files.write_atomically(path, safetensors.numpy.save(tensors, metadata))


def load(path: files.PathLike, architecture: Any = None, **options: Any) -> Optimizer:
    """The optimizer in a weight file, or in a run's folder.

    Args:
        path: The file or the folder. Where there is none of that name, `"pretrained"` and
            `"pretrained@1"` are the shipped optimizer.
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
    return stored.architecture.opt_fn(stored.theta)


def pretrained(
    weight_decay: float = 0.0, step_size: float = 1.0, *, version: int | None = None
) -> Optimizer:
    """The shipped optimizer. It needs `num_steps`, and no tuning.

    Each matrix's momentum is whitened in the eigenbasis of its gradients, and orthogonalised. The
    step's length and the rule's settings are learned functions of each tensor's statistics. It was
    meta-trained on training loss from scratch: it overfits scarce data, and its steps are too large
    for fine-tuning.

    Args:
        weight_decay: The decay that each matrix gets over the whole run: at 1, weights without a
            gradient shrink by a factor of e.
        step_size: Multiplies its steps.
        version: By default the newest. A version's steps never change, so name one in an experiment
            that must repeat. Its SPEC is `pretrained@1`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import metaopt
        >>> tx = metaopt.pretrained().as_optax(num_steps=1000)
        >>> params = jnp.ones(3)
        >>> updates, state = jax.jit(tx.update)(2 * params, tx.init(params), params)
        >>> bool((updates < 0).all())
        True

    References:
        Vyas et al., SOAP: improving and stabilizing Shampoo using Adam, 2025.

        Jordan et al., Muon: an optimizer for hidden layers in neural networks, 2024.
    """
    return load(_file_of(version), weight_decay=weight_decay, step_size=step_size)


def shipped(name: str) -> Path | None:
    """The weight file that `pretrained` or `pretrained@VERSION` names. None for any other name."""
    match = re.fullmatch(r"pretrained(?:@(\w*|[\d.]+))?", name.lower())
    return _file_of(match[1]) if match else None


def _file_of(version: int | str | None) -> Path:
    by_name = {str(number): path for number, path in VERSIONS.items()}
    if version is not None and str(version) not in by_name:
        raise MetaoptError(f"pretrained has no version {version!r}; it has {', '.join(by_name)}.")
    return by_name.get(str(version), PRETRAINED)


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
    if isinstance(path, str) and not os.path.exists(path):
        path = shipped(path) or path
    path = files.expand(path)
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
    architecture = _build(path, header, architecture, options)
    return Weights(architecture, fit(architecture, tensors, str(path)), header["provenance"])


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
        for key, value in stored_options(given).items():
            if header["options"].get(key, value) != value:
                message = f"{path} has {key}={header['options'][key]}, but is used with {value}."
                warnings.warn(message, stacklevel=1)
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
