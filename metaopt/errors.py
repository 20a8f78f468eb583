"""The error that users see."""

from metaopt._util.errors import MetaoptError

__all__ = ["MetaoptError"]
