"""What a tensor is, by the names and shapes that haiku, Flax, Equinox and PyTorch models use.

The answer is a role and a letter for each axis: `s` stack, `w` window, `i` inputs, `o` outputs.
"""

import collections
import math
import re
from collections.abc import Iterator, Mapping

from metaopt.layout.view import Shape

_WEIGHT = r"(kernel|weight|w|W)([_\d].*)?|.*_(kernel|weight|w)"
_BIAS_OF = {"kernel": "bias", "weight": "bias", "w": "b", "W": "b"}
_GAIN_OR_BIAS = r"(bias|scale|gain|offset)(e?s)?[_\d]*"
_NORM = r"(layer|rms|batch|group|instance)?norms?|ln|bn"
_NORMALISED_LAYER = r"spectral|weight"
_DENSE = r"dense|linear|fc"
_CONTAINER = r"blocks|layers|experts"
_ATTENTION_IN = r"query|key|value|w?[qkv]|w?qkv"
_ATTENTION_OUT = r"out|output|w?o"
_EMBEDDING = r"emb|embed|embeddings?|embedder|wte|wpe"
_T5_TABLES = ("shared", "relative_attention_bias")
_HEAD = r"head|classifier|logits|readout|unembed|unembedding"
_ATTENTION_HEADS = r"attn|attention|dim"
_USUAL_WINDOWS = (1, 3, 5, 7)


def _split(path: str) -> list[str]:
    return [name for name in re.split(r"[/.]", path) if name != "~"]


def _has(words: str, *names: str) -> bool:
    """Tells whether one of the words is in one of the names, as `conv` is in `ConvTranspose_0`."""
    found = (word for name in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return any(re.fullmatch(words, word.lower()) for word in found)


class Conventions:
    """Reads each tensor of a model with the help of its neighbours."""

    def __init__(self, shapes: Mapping[str, Shape], stacked: Mapping[str, int]) -> None:
        """`stacked` holds the number of leading axes that are known to be a stack."""
        self._names = {path: ["", *_split(path)][-2:] for path in shapes}
        self._biases = {
            path: bias for path in shapes if (bias := self._bias_path(path)) and bias in shapes
        }
        self._weights = {bias: path for path, bias in self._biases.items()}
        self.members = {path: shape[stacked.get(path, 0) :] for path, shape in shapes.items()}
        """Each tensor's shape without its stack axes."""
        for name, paths in self._modules():
            if self._is_stack(name, paths):
                self.members |= {path: self.members[path][1:] for path in paths}

    def _bias_path(self, path: str) -> str | None:
        name = self._names[path][1]
        if not re.fullmatch(_WEIGHT, name):
            return None
        parts = re.split(r"([_\d]+)", name)
        return path.removesuffix(name) + "".join(_BIAS_OF.get(part, part) for part in parts)

    def _bias(self, path: str) -> Shape | None:
        return self.members[self._biases[path]] if path in self._biases else None

    def _modules(self) -> Iterator[tuple[str, list[str]]]:
        """Yields each subtree's name and tensors, outermost first, then each weight and bias."""
        subtrees = collections.defaultdict(list)
        for path in self.members:
            names = ("", *_split(path))
            for depth in range(1, len(names) + 1):
                if depth < len(names) or not (path in self._biases or path in self._weights):
                    subtrees[names[:depth]].append(path)
        for names in sorted(subtrees, key=len):
            yield names[-1], subtrees[names]
        for weight, bias in self._biases.items():
            yield "", [weight, bias]

    def _is_stack(self, name: str, paths: list[str]) -> bool:
        """A stack's tensors share a leading axis, and one of them has an axis too many."""
        shapes = [self.members[path] for path in paths]
        for path, shape in zip(paths, shapes, strict=True):
            least = 2 if self._is_named_vector(path) or path in self._weights else 3
            if len(shape) < least or shape[0] != shapes[0][0] or shape[0] == 1:
                return False
        if re.fullmatch(_CONTAINER, name) and all(len(shape) == 3 for shape in shapes):
            return not any(re.search(rf"{name}[/.]\d|[cC]onv", path) for path in paths)
        return any(self._has_extra_axis(path, paths) for path in paths)

    def _has_extra_axis(self, path: str, beside: list[str]) -> bool:
        shape, (module, _) = self.members[path], self._names[path]
        if weight := self._weights.get(path):
            kernel = self.members[weight]
            is_per_head = _has(_ATTENTION_IN, module) and shape in (kernel[1:], kernel[:-1])
            return weight in beside and not is_per_head and math.prod(shape[1:]) > 1
        if self._is_named_vector(path):
            return math.prod(shape[1:]) > 1
        return len(shape) == 3 and _has(_DENSE, module) and not _has("general|conv", module)

    def _is_named_vector(self, path: str) -> bool:
        module, name = self._names[path]
        if re.fullmatch(_GAIN_OR_BIAS, name):
            return True
        is_layer = name == "kernel" or _has(f"{_DENSE}|conv|proj|modulation", module, name)
        is_layer |= _has(_NORMALISED_LAYER, module)
        if self.is_weight(path) and (bias := self._bias(path)) is not None:
            is_layer |= math.prod(bias) != math.prod(self.members[path])  # A gain's are equal.
        is_part_of_norm = re.fullmatch(r"weight|gamma|beta|[wgb]", name) and _has(_NORM, module)
        return not is_layer and bool(is_part_of_norm or _has(_NORM, name))

    def is_vector(self, path: str) -> bool:
        """Tells whether the tensor is a gain or a bias, whatever its rank."""
        shape = self.members[path]
        is_one_row = len(shape) > 2 and math.prod(shape) == max(shape) and not self.is_weight(path)
        if is_one_row or self._is_named_vector(path):
            return True
        if self._names[path][1] == "weight" and self._bias(path) == shape:
            return True  # It has a gain for each entry of the bias.
        # A matrix may be called `b` too: a bias has a smaller rank than its weight, or one row.
        weight = self._weights.get(path)
        return weight is not None and (
            len(shape) < len(self.members[weight]) or math.prod(shape) == max(shape, default=1)
        )

    def is_weight(self, path: str) -> bool:
        return bool(re.fullmatch(_WEIGHT, self._names[path][1]))

    def _layer_names(self, path: str) -> list[str]:
        """Returns the name that says which layer this is: the module's, for a plain `w`."""
        module, name = self._names[path]
        return [module] if name in _BIAS_OF else [name]

    def role(self, path: str) -> str | None:
        """Returns `embedding` or `head` if the names say so, and otherwise None."""
        shape, names = self.members[path], self._layer_names(path)
        if len(shape) != 2 and not (len(shape) == 3 and shape[0] == 1 and not self.is_weight(path)):
            return None
        if (_has(_HEAD, *names) and not _has(_ATTENTION_HEADS, *names)) or names == ["embed_out"]:
            return "head"
        is_dense = path in self._biases or self._names[path][1] == "kernel"
        is_dense |= _has(f"{_DENSE}|proj|projection", *names)
        is_table = _has(_EMBEDDING, *names) or names[0] in _T5_TABLES
        return "embedding" if is_table and not is_dense else None

    def outputs_first(self, path: str) -> bool | None:
        """Decides by the bias's length, the window's place or the name. None means unknown."""
        shape, (module, name) = self.members[path], self._names[path]
        if (bias := self._bias(path)) is not None:
            first, last = (math.prod(bias) == length for length in (shape[0], shape[-1]))
            if first != last:
                return first
        if len(shape) == 4:
            for is_first, window, outputs in (
                (True, shape[2:], shape[0]),
                (False, shape[:2], shape[3]),
            ):
                if window[0] == window[1] in _USUAL_WINDOWS and outputs > max(_USUAL_WINDOWS):
                    return is_first
        if len(shape) == 2 and module in ("c_attn", "c_fc", "c_proj", "q_attn"):
            # Ports of GPT-2 store these either way, under the same names. c_fc always widens.
            for other, (its_module, _) in self._names.items():
                if its_module == "c_fc" and len(widening := self.members[other]) == 2:
                    return widening[0] > widening[1]
        return "weight" in name.split("_") if self.is_weight(path) else None

    def attention_axes(self, path: str, outputs_first: bool) -> str | None:
        """Returns the axes of an attention kernel of rank 3, or None for any other tensor."""
        shape, names, bias = self.members[path], self._layer_names(path), self._bias(path)
        if len(shape) != 3 or _has("conv|einsum", *names):
            return None
        if outputs_first:
            shape = (*shape[2:], *shape[:2])
        is_wide = shape[0] >= max(shape[1], 2)  # A window or a stack is short.
        if bias == shape[1:] or (bias is None and is_wide and _has(_ATTENTION_IN, *names)):
            return "ooi" if outputs_first else "ioo"
        if _has(_ATTENTION_OUT, *names) and re.search("att(n|ention)|mha", path.lower()):
            return "oii" if outputs_first else "iio"
        return None

    def is_convolution(self, path: str) -> bool:
        module, name = self._names[path]
        has_channel_bias = name == "weight" and path in self._biases
        return len(self.members[path]) > 3 or has_channel_bias or _has("conv", module, name)

    def convolution_axes(self, path: str, outputs_first: bool) -> str:
        """PyTorch's and haiku's transposed convolutions swap the two channel axes."""
        shape, bias = self.members[path], self._bias(path)
        outputs, inputs = shape[:2] if outputs_first else shape[:-3:-1]
        is_swapped = bool(re.search(r"conv\d_d_transpose", self._names[path][0]))
        if bias is not None and inputs != outputs:
            is_swapped = math.prod(bias) == inputs
        window = "w" * (len(shape) - 2)
        if outputs_first:
            return ("io" if is_swapped else "oi") + window
        return window + ("oi" if is_swapped else "io")
