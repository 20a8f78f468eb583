"""What a benchmark has measured, as a file for each hash of everything that decides it."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import pydantic

from metaopt._run.mesh import hardware
from metaopt._util import files, processes

_PROCEDURE_VERSION = 3  # raise it when the same programs would be tuned or scored differently
_Stored = TypeVar("_Stored", bound=pydantic.BaseModel)


def cached(
    folder: Path, kind: type[_Stored], inputs: list[Any], make: Callable[[], _Stored]
) -> _Stored:
    """`make()`, unless `folder` holds what it gave for these inputs on such a machine."""
    machine = hardware() | {"devices": None, "jax": jax.__version__}
    digest = hashlib.sha256(json.dumps([_PROCEDURE_VERSION, *inputs, machine]).encode())
    path = folder / f"{kind.__name__.lower()}-{digest.hexdigest()[:32]}.json"
    result = None
    with contextlib.suppress(OSError, pydantic.ValidationError):
        result = kind.model_validate_json(path.read_bytes())
    if processes.on_any_process(result is None) or result is None:
        result = make()
        if processes.is_main_process():
            files.write_atomically(path, result.model_dump_json())
    return result
