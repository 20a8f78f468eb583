"""Measures speed on whatever device is present, beside the peer if its checkout is given."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import tyro

SCRIPTS = Path(__file__).parent
SECTIONS = {
    "pes": ["pes mlp 32", "pes adafac_mlp 32", "pes adafac_mlp 4"],
    "sweep": ["sweep"],
    "update": ["update mlp 32", "update adafac_mlp 32", "update adafac_mlp 4", "update velo 4"],
    "shipped": ["update pretrained", "update muon", "update adam"],
    "overhead": ["overhead adam", "overhead adamw", "overhead lamb"],
    "compile": ["compile_time adafac_mlp 4"],
    "scaling": [f"pes adafac_mlp 4 {x}" for x in ("2 20 1", "20 20 1", "2 200 1", "2 20 10")],
    "machine": ["machine"],
}
WITH_PEER = ("pes", "sweep", "update")


def measure(script: str, arguments: list[str], cache: str) -> dict[str, float]:
    command = [sys.executable, str(SCRIPTS / script), *arguments]
    result = subprocess.run(
        command, env=os.environ | {"XDG_CACHE_HOME": cache}, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def one_round(case: str, peer: Path | None, warm: bool) -> dict[str, float]:
    """Ours with an empty compilation cache, and the peer straight after."""
    with tempfile.TemporaryDirectory() as cache:
        figures = measure("time_metaopt.py", case.split(), cache)
        theirs = measure("time_peer.py", [str(peer), *case.split()], cache) if peer else {}
        if warm:
            again = measure("time_metaopt.py", case.split(), cache)
            figures["second_run_first_step_s"] = again["first_step_s"]
    for name, value in theirs.items():
        for ours in [key for key in figures if key in (name, f"warm_{name}")]:
            ratio = figures[ours] / value
            figures[f"{ours} advantage"] = ratio if name.endswith("per_s") else 1 / ratio
        figures[f"{name} of the peer"] = value
    return figures


def main(
    peer: Path | None = None,
    sections: tuple[str, ...] = tuple(SECTIONS),
    rounds: int = 1,
    warm: bool = False,
) -> None:
    """Prints the median of each figure. An advantage is a median of back-to-back ratios.

    Args:
        peer: A checkout of google/learned_optimization.
        sections: What to measure.
        rounds: Repeats of each measurement.
        warm: Also times the first outer step of a second run, with the compilation cache filled.
    """
    if peer and not (peer / "learned_optimization").is_dir():
        sys.exit(f"{peer} is not a checkout of google/learned_optimization.")
    if unknown := set(sections) - set(SECTIONS):
        sys.exit(f"Unknown section {unknown.pop()!r}. Choose from: {', '.join(SECTIONS)}.")
    for section in sections:
        for case in SECTIONS[section]:
            beside = peer if section in WITH_PEER else None
            results = [one_round(case, beside, warm and section == "pes") for _ in range(rounds)]
            print(case)
            for name in sorted(results[0]):
                values = [result[name] for result in results]
                each = f"   ({', '.join(f'{value:.4g}' for value in values)})" if rounds > 1 else ""
                print(f"  {name:<42}{statistics.median(values):10.4g}{each}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
