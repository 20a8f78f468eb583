"""The MLP task that a table or an `.npz` becomes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from metaopt.tasks import losses, models
from metaopt.tasks.datasets import Dataset
from metaopt.tasks.from_files.targets import Target
from metaopt.tasks.supervised import Supervised

MOST_NUMBERS = 200_000_000
"""The most numbers in a data set that is held in memory, which is 800 MB as float32."""
TOO_LARGE = "Use part of it, or stream it with metaopt.tasks.from_arrays."
_MOST_NAMES_SHOWN = 6


def task(
    path: Path, x: np.ndarray, y: Target, rows: dict[str, np.ndarray], inputs: str, target: str
) -> Supervised:
    """Makes the task. `rows` has each split's row numbers; `inputs` and `target` describe it."""
    splits = {split: {"x": x[part], "y": y.values[part]} for split, part in rows.items()}
    if y.classes:
        outputs, about = y.classes, f"{y.classes:,} classes"
        if unseen := y.classes - len(np.unique(splits["train"]["y"])):
            about += f", {unseen:,} of them with no training row"
    else:
        outputs = y.values.shape[1]
        about = "a number, standardised" if outputs == 1 else f"{outputs:,} numbers, standardised"
    about = f"{inputs}; target {target}: {about}"
    dataset = Dataset(path.name, lambda: splits, x.shape[1:], outputs, about=about)
    loss: Any = losses.cross_entropy if y.classes else losses.squared_error
    return Supervised(dataset, partial(models.mlp, hidden=(64, 64)), loss, splits=tuple(splits))


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return ", ".join(names[:_MOST_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
