"""Tells a rule what each tensor is, and which of its axes are stack, inputs and outputs."""

from metaopt.layout.declaration import Layout, is_declared, read
from metaopt.layout.view import View

__all__ = ["Layout", "View", "is_declared", "read"]
