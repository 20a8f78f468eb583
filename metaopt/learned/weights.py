"""Weight files: safetensors, with the architecture and its options in the metadata."""

import dataclasses
import json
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
PRETRAINED = Path(__file__).with_name("pretrained.safetensors")
MOST_BYTES = 1 << 30


class Weights(NamedTuple):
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
    """Writes a weight file. `provenance` is any JSON to keep with it."""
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

    A file never causes code to be imported, so for your own architecture pass its class (or an
    instance). `options` replace the stored ones.
    """
    stored = read(path, architecture, **options)
    return stored.architecture.opt_fn(stored.theta)


def pretrained(weight_decay: float = 0.0, step_size: float = 1.0) -> Optimizer:
    """The shipped optimizer. It needs `num_steps`, and no tuning.

    `step_size` multiplies its steps. `weight_decay` is the decay that each matrix gets over the
    whole run: at 1, weights without a gradient would shrink by a factor of e.
    """
    return load(PRETRAINED, weight_decay=weight_decay, step_size=step_size)


def read(path: files.PathLike, architecture: Any = None, **options: Any) -> Weights:
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise MetaoptError(f"There is no weight file {path}.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise MetaoptError(f"{path} has {size:,} bytes; a weight file has at most {MOST_BYTES:,}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = _header(path, file.metadata())
            tensors = file.get_tensors()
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
