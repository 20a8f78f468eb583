"""Writes the shipped optimizer's version into a recipe, so that its run outlives an upgrade."""

import os
from pathlib import Path
from typing import Any

from metaopt._util import files
from metaopt.learned import resolve, versions, weights
from metaopt.outer_train.recipe import FILE_NAME, Recipe

KEYS = "init_from", "teacher"


def pinned(recipe: Recipe, key: str, version: int) -> Recipe:
    if (spec := getattr(recipe, key)) is None:
        return recipe
    return recipe.model_copy(update={key: resolve.pinned(spec, version)})


def read_stored(path: Path) -> Recipe:
    """The recipe of a run. Runs named no version while there was only one."""
    recipe = Recipe.read(path)
    for key in KEYS:
        recipe = pinned(recipe, key, 1)
    return recipe


def if_stored(source: Any) -> Any:
    """A run's own recipe keeps its version when it is run again elsewhere."""
    if isinstance(source, str | os.PathLike):
        path = files.expand(source)
        if path.name == FILE_NAME and path.is_file() and path.with_name(weights.FILE_NAME).exists():
            return read_stored(path)
    return source


def as_in(recipe: Recipe, stored: Recipe) -> Recipe:
    """With the versions of the run that it continues."""
    for key in KEYS:
        choices = (pinned(recipe, key, version) for version in versions.FILES)
        recipe = next((one for one in choices if getattr(one, key) == getattr(stored, key)), recipe)
    return recipe
