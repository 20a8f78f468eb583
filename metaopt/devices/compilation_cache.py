"""JAX's compilation cache on disk."""

import contextlib
import functools
import glob
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import jax

from metaopt._util import files

_FOLDER = "jax_compilation_cache_dir"
_DAMAGED = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def _default() -> str:
    return str(files.cache_folder() / "compiled")


def use_default() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX has been given another."""
    if jax.config.values[_FOLDER] is None:
        jax.config.update(_FOLDER, _default())
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def drop_default() -> None:
    """Turns the default cache off, for a run on hosts that may not share it.

    Only process 0 writes to a cache. If it alone skips compiling, GPUs that autotune together hang.
    """
    if jax.config.values[_FOLDER] == _default():
        jax.config.update(_FOLDER, None)


def repair_when_damaged() -> None:
    """Deletes a damaged entry when JAX warns of it, since JAX itself never replaces one."""
    if getattr(warnings.showwarning, "func", None) is not _repair_and_show:
        warnings.showwarning = functools.partial(_repair_and_show, warnings.showwarning)


def _repair_and_show(
    show: Callable[..., None], message: Warning | str, *place: object, **options: object
) -> None:
    if damaged := _DAMAGED.match(str(message)):
        # The warning names the program but not its hash, so all of that name are compiled again.
        with contextlib.suppress(OSError):
            for entry in Path(jax.config.values[_FOLDER]).glob(f"{glob.escape(damaged[1])}-*"):
                entry.unlink(missing_ok=True)
                message = f"Replacing the compilation cache's damaged entry for {damaged[1]}."
    show(message, *place, **options)
