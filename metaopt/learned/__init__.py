"""Learned architectures, and their weight files."""

from metaopt.learned.published.importing import import_weights
from metaopt.learned.registry import get, names
from metaopt.learned.weights import load, pretrained, save

__all__ = ["get", "import_weights", "load", "names", "pretrained", "save"]
