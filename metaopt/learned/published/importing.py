"""Converts published weights, which are Flax msgpack files, without Flax or TensorFlow."""

import hashlib
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from metaopt._util import files, trees
from metaopt._util.errors import MetaoptError, lookup
from metaopt._util.trees import Tree
from metaopt.learned import registry, weight_files, weights

_ARRAY, _NUMPY_SCALAR = 1, 3  # Flax's msgpack extension types
_HUB_FILE = "theta.state"
_F30_BLOCKS = 14

Converted = tuple[Tree, dict[str, Any]]
"""A theta, and the options of its architecture that its shapes show."""


class _Stored:
    """The arrays of a published file, by path. It remembers which have not been read."""

    def __init__(self, tree: Tree) -> None:
        self.arrays = trees.by_path(tree)
        self.unused = set(self.arrays)

    def __getitem__(self, path: str) -> np.ndarray:
        self.unused.discard(path)
        return np.asarray(self.arrays[path], np.float32)

    def linear(self, path: str) -> Tree:
        return {"w": self[f"{path}/w"], "b": self[f"{path}/b"]}

    def lstm(self) -> Tree:
        start = {name: self[f"lstm_init_state/{name}"] for name in ("hidden", "cell")}
        return {"start": start, "core": {"rnn/linear": self.linear("rnn_params/rnn/linear")}}

    def mlp(self, weight_path: str, bias_path: str) -> Converted:
        """Returns an MLP and its sizes. The two paths have a `{}` for a layer's number."""
        layers = []
        for index in itertools.count():
            if index > 1 and bias_path.format(index) not in self.arrays:
                break
            path = weight_path.format(index)
            if f"{path}__0" in self.arrays:  # stored as a block for each group of inputs
                w = np.concatenate([self[f"{path}__{block}"] for block in range(_F30_BLOCKS)], -2)
            else:
                w = self[path]
            layers.append({"w": w, "b": self[bias_path.format(index)]})
        sizes = {"hidden_size": layers[0]["b"].shape[-1], "hidden_layers": len(layers) - 1}
        return {f"mlp/~/linear_{index}": layer for index, layer in enumerate(layers)}, sizes

    def haiku_mlp(self, prefix: str = "") -> Converted:
        return self.mlp(f"{prefix}mlp/~/linear_{{}}/w", f"{prefix}mlp/~/linear_{{}}/b")

    def flat_mlp(self, prefix: str) -> Converted:
        return self.mlp(f"{prefix}/~/w{{}}", f"{prefix}/~/b{{}}")

    def lstm_size(self) -> dict[str, int]:
        return {"lstm_size": self["lstm_init_state/cell"].shape[-1]}


def _adafac_mlp(stored: _Stored) -> Converted:
    mlp, sizes = stored.flat_mlp("nn")
    names = {"momenta": "momentum", "second_moment": "rms", "factored": "adafactor"}
    decays = {ours: stored[f"{theirs}_decays"] for ours, theirs in names.items()}
    return {"mlp": mlp, "decays": decays}, sizes


def _rnn_mlp(stored: _Stored) -> Converted:
    mlp, sizes = stored.haiku_mlp("ffmod_params/")
    theta = {
        "first_from_mlp": stored["initial_from_mlp"],
        "first_from_lstm": stored["initial_from_lstm"],
        "mlp": mlp,
        "lstm": stored.lstm(),
        "to_mlp": stored.linear("rnn_to_ff_params/rnn_to_ff"),
        "to_lstm": stored.linear("rnn_to_in_params/rnn_to_in"),
    }
    return theta, sizes | stored.lstm_size()


def _nn_adam(stored: _Stored) -> Converted:
    controls = [stored[f"per_layer_{name}"] for name in ("lr", "beta1", "beta2", "epsilon")]
    theta = {
        "first_controls": np.stack(controls),
        "lstm": stored.lstm(),
        "to_controls": stored.linear("rnn_to_controls_params/rnn_to_controls"),
    }
    return theta, stored.lstm_size()


def _steered(stored: _Stored) -> Converted:
    mlps, sizes = stored.flat_mlp("ff_mod_stack")
    stored.linear("rnn_params/linear")  # the published code computes this layer and discards it
    names = {"pooled": "linear_1", "own": "linear_2", "mix": "rnn_to_controls", "size": "step_size"}
    controller = {ours: stored.linear(f"rnn_params/{theirs}") for ours, theirs in names.items()}
    theta = {"mlps": mlps, "controller": controller | {"lstm": stored.lstm()}}
    return theta, sizes | stored.lstm_size() | {"mlps": controller["mix"]["b"].size}


def _renamed(**names: str) -> Callable[[_Stored], Converted]:
    return lambda stored: ({ours: stored[theirs] for ours, theirs in names.items()}, {})


_CONVERTERS: dict[str, Callable[[_Stored], Converted]] = {
    "learnable_sgd": _renamed(learning_rate="log_lr"),
    "learnable_sgdm": _renamed(learning_rate="log_lr", momentum="one_minus_momentum"),
    "learnable_adam": _renamed(
        learning_rate="log_lr",
        beta1="one_minus_beta1",
        beta2="one_minus_beta2",
        epsilon="log_epsilon",
    ),
    "mlp": lambda stored: stored.haiku_mlp(),
    "adafac_mlp": _adafac_mlp,
    "rnn_mlp": _rnn_mlp,
    "nn_adam": _nn_adam,
    "velo": _steered,
    "celo": _steered,
    "celo2": lambda stored: stored.flat_mlp("ff_mod_stack"),
}


def import_weights(source: files.PathLike, arch: str, out: files.PathLike, **options: Any) -> None:
    """Converts a msgpack file, or a Hugging Face repository's `theta.state`, to a weight file.

    Args:
        source: The file, in Flax's layout, or the repository's id.
        arch: The architecture's name. Its sizes are read from the shapes.
        out: The weight file to write. Only an earlier import of the same weights is replaced.
        **options: The architecture's options that shapes cannot show, such as `mixing_factor`.

    Examples:
        >>> import msgpack, pathlib
        >>> import metaopt
        >>> _ = pathlib.Path("theta.state").write_bytes(msgpack.packb({"log_lr": 0.0}))
        >>> metaopt.learned.import_weights("theta.state", "learnable_sgd", "imported.safetensors")
        >>> float(metaopt.load("imported.safetensors").learning_rate)
        1.0
    """
    convert = lookup("published architecture", arch, _CONVERTERS)
    registry.get(arch, **options)  # refuses a wrong option before any download
    origin, earlier = Path(source).name, weight_files.replaceable(out, "import")
    taken = MetaoptError(f"{out} holds other imported weights. Choose another name, or move it.")
    if earlier and earlier[0]["provenance"].get("imported_from") != origin:
        raise taken
    if earlier and earlier[0]["architecture"] != arch.strip().lower():
        raise taken
    content = files.read_bytes(_locate(str(source)), "msgpack file", weight_files.MOST_BYTES)
    tree = _unpack(content, source)
    # Google's checkpoints keep theta beside the number of its generation and step.
    stored = _Stored(tree["params"] if tree.keys() == {"params", "gen_id", "step"} else tree)
    found = ", ".join(sorted({path.split("/")[0] for path in stored.arrays})[:12]) or "nothing"
    try:
        theta, sizes = convert(stored)
    except KeyError as error:
        raise MetaoptError(
            f"{source} is not {arch}: expected {error}, and found {found}."
        ) from error
    except (ValueError, IndexError, TypeError) as error:
        raise MetaoptError(f"{source} is not {arch}: its shapes disagree ({error}).") from error
    if stored.unused:
        raise MetaoptError(
            f"{source} is not {arch}: found {min(stored.unused)!r}, and expected no more."
        )
    architecture = registry.get(arch, **sizes | options)
    theta = weights.fit(architecture, trees.by_path(theta), str(source))
    if earlier and trees.digest(earlier[1]) != trees.digest(theta):
        raise taken
    weight_files.replaceable(out, "import")  # a file may have appeared during the download
    provenance = {"imported_from": origin, "sha256": hashlib.sha256(content).hexdigest()}
    files.write_atomically(out, weights.serialize(architecture, theta, provenance, "import"))


def _unpack(content: bytes, source: files.PathLike) -> Tree:
    def extension(code: int, payload: bytes) -> np.ndarray:
        if code not in (_ARRAY, _NUMPY_SCALAR):
            raise ValueError(f"it has a value of extension type {code}")
        shape, dtype, buffer = msgpack.unpackb(payload)
        return np.frombuffer(buffer, np.dtype(dtype)).reshape(shape)

    try:
        return dict(msgpack.unpackb(content, ext_hook=extension))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise MetaoptError(
            f"Expected a Flax msgpack file, but {source} ({len(content):,} bytes) is cut or in "
            f"another format: {error}."
        ) from error


def _locate(source: str) -> Path:
    path = files.expand(source)
    looks_like_file = path.suffix in (".state", ".msgpack") or path.parent.is_dir()
    if path.exists() or looks_like_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return path
    try:
        import huggingface_hub
    except ImportError as error:
        raise MetaoptError(
            f"There is no file {source}. To read it as a Hugging Face repository, install this "
            "project with its `hub` extra."
        ) from error
    try:
        return Path(huggingface_hub.hf_hub_download(source, _HUB_FILE))
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        reason = str(error).partition("\n")[0]
        raise MetaoptError(
            f"Cannot get {_HUB_FILE} from the repository {source}: {reason}"
        ) from error
