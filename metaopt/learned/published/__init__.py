"""Architectures from the literature, and the import of their published weights."""

from metaopt.learned.published.importing import import_weights as import_weights
