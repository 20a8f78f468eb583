"""Saves an architecture with its theta, and loads them again as an optimizer."""

import dataclasses
import functools
import json
import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from metaopt._rules.facts import UNKNOWN, Facts
from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError, check_flag, check_positive, construct
from metaopt._util.names import settings
from metaopt._util.trees import Tree
from metaopt.base import LearnedOptimizer, Optimizer
from metaopt.learned import registry, source, versions, weight_files
from metaopt.learned.weight_files import Header, Tensors

FILE_NAME = weight_files.FILE_NAME
PRETRAINED = versions.FILES[versions.NEWEST]
"""The weight file of the shipped optimizer's newest version."""


class Weights(NamedTuple):
    """The content of a weight file.

    Attributes:
        architecture: The architecture, with its stored options.
        theta: The meta-parameters, as NumPy arrays.
        provenance: A record of how they were made. A run stores its recipe, seed, step, compute,
            data digests, hardware, versions and licence.

    Examples:
        >>> from metaopt import learned
        >>> architecture, theta, provenance = learned.read(learned.PRETRAINED)
        >>> optimizer = architecture.opt_fn(theta)
    """

    architecture: LearnedOptimizer
    theta: Tree
    provenance: dict[str, Any]

    def optimizer(self) -> Optimizer:
        """Returns the optimizer of these weights.

        If meta-training always stated the epochs, it never trained the weights for a run that
        states none. Such a run is therefore assumed to be like those of meta-training.
        """
        optimizer = self.architecture.opt_fn(self.theta)
        if self.provenance.get("always_told_epochs") and reads_epochs(self.architecture):
            return optimizer.with_defaults(facts=functools.partial(_assumed_facts, self.provenance))
        return optimizer


def reads_epochs(architecture: LearnedOptimizer) -> bool:
    """Whether the architecture has the option `epochs`, and leaves its value to the task."""
    return getattr(architecture, "epochs", 0) is None


def _assumed_facts(provenance: dict[str, Any], num_steps: ArrayLike | None) -> Facts:
    per_step = provenance.get("epochs_per_step")
    if per_step is None or num_steps is None:
        outcome, assumed = "they may do worse without", Facts()
    else:
        check_positive("The weight file's epochs_per_step", per_step)
        outcome = f"they assume {per_step:.3g} epochs a step, as there"
        assumed = Facts(per_step * num_steps, provenance.get("fine_tuning", UNKNOWN))
    warnings.warn(
        f"In meta-training, these weights were always told the run's epochs, and {outcome}. State "
        "the epochs, as in metaopt.load(folder, epochs=3).",
        stacklevel=1,
    )
    return assumed


def load(
    path: files.PathLike, architecture: Any = None, *, trust_source: bool = False, **options: Any
) -> Optimizer:
    """Returns the optimizer in a weight file, or in a run's folder.

    Args:
        path: The file or the folder. Where there is none of that name, `"pretrained"` is the
            shipped optimizer, and `"pretrained@1"` a version of it.
        architecture: The class of a custom architecture, or an instance of it.
        trust_source: Whether to run the source of a custom architecture that the file carries. It
            can do anything that a Python program can, so read it first with `read_source`.
        **options: Values that replace the architecture's stored options.

    Examples:
        >>> import jax
        >>> import metaopt
        >>> lopt = metaopt.learned.get("whitened")
        >>> metaopt.learned.save("start.safetensors", lopt, lopt.init(jax.random.key(0)))
        >>> tx = metaopt.load("start.safetensors", step_size=0.5).as_optax(num_steps=1000)
    """
    return read(path, architecture, trust_source=trust_source, **options).optimizer()


def pretrained(
    weight_decay: float = 0.0,
    step_size: float = 1.0,
    *,
    epochs: float | None = None,
    fine_tuning: bool | None = None,
    version: int | None = None,
) -> Optimizer:
    """Returns the shipped optimizer. It needs no tuning.

    Each matrix's momentum is whitened and orthogonalised. The steps start small enough for trained
    weights, and grow while the gradient agrees with them. A small network sets each tensor's step
    size, decay, momentum and averaging, from its role and its statistics.

    Give `num_steps` if you know it, and the last weights are the best. Without it, or past it,
    evaluate the weights of `get_eval_params`.

    Args:
        weight_decay: A decay on top of its own. At 1, a matrix shrinks by a factor of e in the run.
        step_size: A factor on its steps.
        epochs: A hint of the passes over the training data in the whole run.
        fine_tuning: A hint of whether the weights are trained already.
        version: The version, by default the newest. A version's steps never change, so name one in
            an experiment that must repeat, and to go on from a saved optimizer state. Versions 1
            and 2 need `num_steps`, and version 1 takes no hints. As a SPEC, it is `pretrained@1`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> import metaopt
        >>> tx = metaopt.pretrained().as_optax(num_steps=1000)
        >>> params = jnp.ones(3)
        >>> updates, state = jax.jit(tx.update)(2 * params, tx.init(params), params)
        >>> bool((updates < 0).all())
        True

    References:
        Li, Preconditioned stochastic gradient descent, 2018.

        Jordan et al., Muon: an optimizer for hidden layers in neural networks, 2024.

        Mishchenko and Defazio, Prodigy: an expeditiously adaptive parameter-free learner, 2024.
    """
    version = versions.NEWEST if version is None else versions.checked(version)
    given = {"epochs": epochs, "fine_tuning": fine_tuning}
    stated = {name: value for name, value in given.items() if value is not None}
    if stated and version == 1:
        raise MetaoptError(f"Version 1 of pretrained cannot use {' or '.join(stated)}.")
    options = {"weight_decay": weight_decay, "step_size": step_size} | stated
    return _read_file(versions.FILES[version], None, options).optimizer()


def read(
    path: files.PathLike, architecture: Any = None, *, trust_source: bool = False, **options: Any
) -> Weights:
    """Returns the architecture, theta and provenance in a weight file, or in a run's folder.

    Args:
        path: The file or the folder, as for `load`.
        architecture: The class of a custom architecture, as for `load`.
        trust_source: Whether to run the source that the file carries, as for `load`.
        **options: Values that replace the architecture's stored options.

    Examples:
        >>> from metaopt import learned
        >>> learned.read(learned.PRETRAINED).provenance["recipe"]["estimator"]
        'full_es'
    """
    name = os.fspath(path)
    if name == str(PRETRAINED) or (isinstance(path, str) and not os.path.exists(path)):
        return read_named(name, architecture, options, trust_source)
    return _read_file(files.expand(path), architecture, options, trust_source)


def read_named(name: str, architecture: Any, options: dict[str, Any], trust: bool) -> Weights:
    """Reads like `read`, but the shipped optimizer's names come before a file of that name."""
    path = versions.file_named(name) or files.expand(name)
    try:
        return _read_file(path, architecture, options, trust)
    except MetaoptError as error:
        older = versions.FILES.items() if path == PRETRAINED else ()
        if fitting := [n for n, file in older if _fits(file, architecture, options)]:
            raise MetaoptError(
                f"{error} That fits only version {fitting[-1]} of the shipped optimizer: write "
                f"pretrained@{fitting[-1]}."
            ) from error
        raise


def _fits(file: Path, architecture: Any, options: dict[str, Any]) -> bool:
    try:
        _read_file(file, architecture, options)
    except MetaoptError:
        return False
    return True


def read_source(path: files.PathLike) -> str:
    """Returns the source of the custom architecture in a weight file, without running it.

    Args:
        path: The file, or a run's folder.

    Examples:
        >>> from metaopt import learned
        >>> learned.read_source(learned.PRETRAINED)
        Traceback (most recent call last):
        metaopt._util.errors.MetaoptError: ... carries no source.
    """
    header, _ = weight_files.unpack(files.expand(path))
    if "source" not in header:
        raise MetaoptError(f"{path} carries no source.")
    return header["source"]


def _read_file(path: Path, given: Any, options: dict[str, Any], trust: bool = False) -> Weights:
    check_flag("trust_source", trust)
    header, tensors = weight_files.unpack(path)
    if given is None and not header["built_in"]:
        given = _carried_class(path, header, trust)
    built = _build(header, given, options)
    theta = fit(built, tensors, str(path))
    if isinstance(given, LearnedOptimizer):
        for key, value in _stored_options(given).items():
            if header["options"].get(key, value) != value:
                message = f"{path} has {key}={header['options'][key]}, but is used with {value}."
                warnings.warn(message, stacklevel=1)
    return Weights(built, theta, header["provenance"])


def _carried_class(path: Path, header: Header, trust: bool) -> type:
    name = header["architecture"]
    supply = (
        f"Supply the class: metaopt.load(path, architecture={name}), or the SPEC "
        f"{path}:architecture=my.py:{name}."
    )
    if "source" not in header:
        raise MetaoptError(f"{path} holds a custom architecture, {name}, but no source. {supply}")
    if not trust:
        raise MetaoptError(
            f"{path} holds a custom architecture, {name}, whose source runs only if you trust it. "
            f"Read it with print(metaopt.learned.read_source({str(path)!r})). Then pass "
            f"trust_source=True, or write the SPEC {path}:trust_source=true. Do you have your own "
            f"copy? {supply}"
        )
    return source.run(header["source"], name)


def _build(header: Header, given: Any, options: dict[str, Any]) -> LearnedOptimizer:
    """Builds the architecture that the header names, or else the given class or instance."""
    if isinstance(given, LearnedOptimizer):
        return construct(given.name, type(given), settings(given) | options) if options else given
    name = header["architecture"]
    # JSON has no tuples.
    stored = {k: tuple(v) if isinstance(v, list) else v for k, v in header["options"].items()}
    if given is None:
        return registry.get(name, **stored | options)
    if not (isinstance(given, type) and issubclass(given, LearnedOptimizer)):
        raise MetaoptError(f"architecture must be a LearnedOptimizer class; got {given!r}.")
    return construct(name, given, (stored if dataclasses.is_dataclass(given) else {}) | options)


def fit(architecture: LearnedOptimizer, tensors: Tensors, origin: str) -> Tree:
    """Arranges the tensors as the architecture's theta, if they are exactly what it expects."""
    template = jax.eval_shape(lambda: architecture.init(jax.random.key(0)))
    expected = {key: leaf.shape for key, leaf in trees.by_path(template).items()}
    for key in sorted(expected.keys() | tensors.keys()):
        found = np.shape(tensors[key]) if key in tensors else None
        if found != expected.get(key):
            wanted, got = (
                "nothing" if x is None else f"shape {x}" for x in (expected.get(key), found)
            )
            raise MetaoptError(
                f"{origin} does not fit {architecture.name}: at {key!r}, expected {wanted} and "
                f"found {got}."
            )
        if not np.isfinite(tensors[key]).all():
            raise MetaoptError(f"{origin} holds NaN or infinity at {key!r}.")
    theta = trees.from_paths(template, tensors)
    return jax.tree.map(lambda leaf, like: np.asarray(leaf, like.dtype), theta, template)


def save(
    path: files.PathLike,
    architecture: LearnedOptimizer,
    theta: Tree,
    provenance: dict[str, Any] | None = None,
    *,
    include_source: bool = True,
) -> None:
    """Writes a weight file, whole or not at all. It replaces only a file that `save` wrote.

    Args:
        path: The file, whose name by custom ends in `.safetensors`.
        architecture: The architecture, whose name and fields are stored.
        theta: Its meta-parameters.
        provenance: Any JSON to keep with them.
        include_source: Whether to store a custom architecture's class, with the definitions that
            it uses, so that others need only this file. Nothing else of your files is stored.

    Examples:
        >>> import jax
        >>> from metaopt import learned
        >>> lopt = learned.get("learnable_sgd")
        >>> learned.save("sgd.safetensors", lopt, lopt.init(jax.random.key(0)), {"seed": 0})
        >>> learned.read("sgd.safetensors").provenance
        {'seed': 0}
    """
    weight_files.replaceable(path, "save")
    content = serialize(architecture, theta, provenance, "save", include_source)
    files.write_atomically(path, content)


def serialize(
    architecture: LearnedOptimizer,
    theta: Tree,
    provenance: dict[str, Any] | None = None,
    writer: str = "train",
    include_source: bool = True,
) -> bytes:
    """Returns the content of a weight file."""
    header = describe(architecture, include_source)
    header |= {"writer": writer, "provenance": provenance or {}}
    tensors = {key: np.array(leaf, order="C") for key, leaf in trees.by_path(theta).items()}
    return weight_files.pack(header, tensors)


def _stored_options(architecture: LearnedOptimizer) -> dict[str, Any]:
    """Returns the architecture's fields, as a weight file holds them."""
    try:
        return json.loads(json.dumps(settings(architecture), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MetaoptError(
            f"The fields of {type(architecture).__name__} go into its weight file, so they must "
            f"be plain JSON values: {error}."
        ) from error


def describe(architecture: LearnedOptimizer, include_source: bool = True) -> Header:
    """Returns what a weight file says of its architecture."""
    name, kind = registry.name_of(architecture), type(architecture)
    header: Header = {"architecture": name or kind.__name__, "built_in": name is not None}
    header["options"] = _stored_options(architecture)
    if name is not None or not include_source:
        return header
    text = source.of(architecture, rebuild=lambda carried: _build(header, carried, {}))
    return header | ({"source": text} if text else {})
