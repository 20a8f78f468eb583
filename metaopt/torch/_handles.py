"""Names objects by strings, for the functions that run while `torch.compile` traces.

Older versions of PyTorch, such as 2.11, pass only constants to such a function.
"""

import uuid
import weakref
from typing import Any

OBJECTS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def new(owner: object) -> str:
    """Returns a key of `OBJECTS` that is never used again, so a compiled step can guard on it."""
    OBJECTS[handle := uuid.uuid4().hex] = owner
    return handle
