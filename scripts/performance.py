"""Checks results and measures speed on whatever device is present, beside the peer if given."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tyro

SCRIPTS = Path(__file__).parent
SECTIONS = {
    "pes": ["pes mlp 32", "pes adafac_mlp 32", "pes adafac_mlp 4"],
    "sweep": ["sweep"],
    "update": ["update mlp 32", "update adafac_mlp 32", "update adafac_mlp 4", "update velo 4"],
    "shipped": ["update pretrained", "update muon", "update adam"],
    "overhead": ["overhead adam", "overhead adamw", "overhead lamb"],
    "compile": ["compile_time adafac_mlp 4"],
    "scaling": ["scaling"],
    "accelerator": ["pes adafac_mlp 4 1024", "update adafac_mlp 4 96", "update adam - 96"],
}
CHECKS = {
    "test_learned.py": "published_trajectory or plain_computation or other_routes",
    "test_estimators.py": "test_estimators",
}
WITH_PEER = ("pes", "sweep", "update")


def measure(script: str, arguments: list[str], cache: str) -> dict[str, Any]:
    command = [sys.executable, str(SCRIPTS / script), *arguments]
    result = subprocess.run(
        command, env=os.environ | {"XDG_CACHE_HOME": cache}, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def check_results() -> None:
    """The published trajectories, the fast paths and the estimators' known answers."""
    paths = [str(SCRIPTS.parent / "tests" / name) for name in CHECKS]
    command = [sys.executable, "-m", "pytest", "-q", *paths, "-k", " or ".join(CHECKS.values())]
    if subprocess.run(
        command, env=os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    ).returncode:
        sys.exit("The checks failed, so nothing was timed.")


def with_floor(figures: dict[str, float], machine: dict[str, float]) -> dict[str, float]:
    """Replaces a step's operations and bytes by what they imply at the machine's best rates."""
    if "flop" in figures:
        compute = figures.pop("flop") / machine["gflop_per_s"]
        seconds = max(compute, figures.pop("bytes", 0) / machine["gb_per_s"]) / 1e9
        units = 1 if machine["platform"] == "cpu" else machine["devices"]
        is_update = "update_ms" in figures
        figures |= {"floor_ms": 1e3 * seconds} if is_update else {"ceiling_per_s": units / seconds}
    return figures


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
    sections: tuple[str, ...] = (),
    rounds: int = 1,
    checks: bool = True,
) -> None:
    """Prints the median of each figure. An advantage is a median of back-to-back ratios.

    Args:
        peer: A checkout of google/learned_optimization.
        sections: What to measure. Default: all, but `accelerator` only on one.
        rounds: Repeats of each measurement.
        checks: Whether to check results first.
    """
    if peer and not (peer / "learned_optimization").is_dir():
        sys.exit(f"{peer} is not a checkout of google/learned_optimization.")
    if unknown := set(sections) - set(SECTIONS):
        sys.exit(f"Unknown section {unknown.pop()!r}. Choose from: {', '.join(SECTIONS)}.")
    if checks:
        check_results()
    with tempfile.TemporaryDirectory() as cache:
        machine = measure("time_metaopt.py", ["machine"], cache)
    print(machine, flush=True)
    on_cpu = machine["platform"] == "cpu"
    for section in sections or [name for name in SECTIONS if name != "accelerator" or not on_cpu]:
        for case in SECTIONS[section]:
            beside = peer if section in WITH_PEER else None
            measured = (one_round(case, beside, warm=section == "pes") for _ in range(rounds))
            results = [with_floor(figures, machine) for figures in measured]
            print(case)
            for name in sorted(results[0]):
                values = [result[name] for result in results]
                each = f"   ({', '.join(f'{value:.4g}' for value in values)})" if rounds > 1 else ""
                print(f"  {name:<42}{statistics.median(values):10.4g}{each}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
