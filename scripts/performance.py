"""Checks results and measures speed on whatever device is present, beside the peer if given."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

SCRIPTS = Path(__file__).parent
SECTIONS = {
    "pes": ["pes mlp 32", "pes adafac_mlp 32", "pes adafac_mlp 4"],
    "quick": ["quick adafac_mlp", "quick celo2"],
    "sweep": ["sweep"],
    "update": ["update mlp 32", "update adafac_mlp 32", "update adafac_mlp 4", "update velo 4"],
    "shipped": [
        f"step_ratio {x}" for x in ("matrices muon", "transformer muon", "embedding adamw")
    ],
    "overhead": ["overhead adam", "overhead adamw", "overhead lamb"],
    "compile": ["compile_time adafac_mlp 4", "compile_transformer"],
    "scaling": ["scaling"],
    # The most telling first, in case time runs out.
    "accelerator": [
        "pes adafac_mlp 4 1024",
        "step_ratio gpt2 muon",
        "update adam - 96",
        "update adafac_mlp 4 96",
    ],
}
CHECKS = {
    "test_learned.py": "(published_trajectory and auto)",
    "test_estimators.py": "test_estimators",
}
WITH_PEER = ("pes", "sweep", "update")
ACCELERATOR_SECONDS = 8 * 60
H100_AIMS = "Aims on an H100: 1M inner steps a second; adafac_mlp's update within 3x of Adam's."


def measure(
    script: str, arguments: list[str], cache: str, seconds: float | None = None
) -> dict[str, Any]:
    command = [sys.executable, str(SCRIPTS / script), *arguments]
    environment = os.environ | {"XDG_CACHE_HOME": cache}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=seconds
    )
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def check_results() -> None:
    """The published trajectories and the estimators' known answers, as users compile them."""
    paths = [str(SCRIPTS.parent / "tests" / name) for name in CHECKS]
    command = [sys.executable, "-m", "pytest", "-q", *paths, "-k", " or ".join(CHECKS.values())]
    settings = {"JAX_DEFAULT_MATMUL_PRECISION": "highest", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    # Compiling takes most of the time, so several processes share the card.
    settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    workers = ["--numprocesses", "auto", "--maxprocesses", "4"]
    if subprocess.run([*command, *workers], env=os.environ | settings).returncode:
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


def one_round(case: str, peer: Path | None, warm: bool, seconds: float | None) -> dict[str, float]:
    """Ours with an empty compilation cache, and the peer straight after."""
    with tempfile.TemporaryDirectory() as cache:
        figures = measure("time_metaopt.py", case.split(), cache, seconds)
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
        sections: What to measure. Default: on an accelerator, `accelerator` alone, within 8
            minutes; on a CPU, all the others.
        rounds: Repeats of each measurement.
        checks: Whether to check results first.
    """
    if peer and not (peer / "learned_optimization").is_dir():
        sys.exit(f"{peer} is not a checkout of google/learned_optimization.")
    if unknown := set(sections) - set(SECTIONS):
        sys.exit(f"Unknown section {unknown.pop()!r}. Choose from: {', '.join(SECTIONS)}.")
    began = time.monotonic()
    if checks:
        check_results()
    with tempfile.TemporaryDirectory() as cache:
        machine = measure("time_metaopt.py", ["machine"], cache)
    print(machine, flush=True)
    on_cpu = machine["platform"] == "cpu"
    is_limited = not (on_cpu or sections) and rounds == 1
    if not on_cpu:
        print(H100_AIMS)
    for section in sections or [name for name in SECTIONS if (name == "accelerator") != on_cpu]:
        for case in SECTIONS[section]:
            beside = peer if section in WITH_PEER else None
            left = began + ACCELERATOR_SECONDS - time.monotonic() if is_limited else None
            try:
                measured = [one_round(case, beside, section == "pes", left) for _ in range(rounds)]
            except subprocess.TimeoutExpired:
                sys.exit(f"Out of time at `{case}`. With --sections accelerator there is no limit.")
            results = [with_floor(figures, machine) for figures in measured]
            print(case)
            for name in sorted(results[0]):
                values = [result[name] for result in results]
                each = f"   ({', '.join(f'{value:.4g}' for value in values)})" if rounds > 1 else ""
                print(f"  {name:<42}{statistics.median(values):10.4g}{each}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
