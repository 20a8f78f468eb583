"""Architectures from the literature, and the import of their published weights."""
