"""The suite turns XLA's optimisations off, to compile sooner. Users have them on."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "selection"),
    [
        ("test_learned.py", "published_trajectory and auto"),
        ("test_release.py", "pretrained or continues"),
    ],
)
def test_known_answers_with_the_optimisations_on(file, selection):
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "tests" / file, "-k", selection]
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
