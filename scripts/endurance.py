"""Checks that a run survives `kill -9` exactly, and that its memory stays flat."""

import logging
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from metaopt._util import trees
from metaopt.learned import weights
from metaopt.outer_train.checkpoints import steps_in

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every restart

RECIPE = "--optimizer mlp:hidden_size=4 --tasks quadratic --estimator pes --pairs 4 --window 5"


def start(out: Path, steps: int, every: int) -> subprocess.Popen[bytes]:
    flags = f"{RECIPE} --outer-steps {steps} --checkpoint-every {every} --out {out}".split()
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        [sys.executable, "-m", "metaopt", "train", *flags], stdout=quiet, stderr=quiet
    )


def latest(out: Path) -> int:
    return max(steps_in(out / "checkpoints"), default=0)


def kill_and_resume(folder: Path, kills: int) -> bool:
    """Checkpoints are so frequent that many kills land inside a save."""
    steps, every, rng = 200 * kills, 10, random.Random(0)
    killed, inside_save = folder / "killed", 0
    for _ in range(kills):
        logs = len(list(killed.glob("events.*")))
        process = start(killed, steps, every)
        while process.poll() is None:
            if len(list(killed.glob("events.*"))) > logs and latest(killed):
                break
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 1.0))
        if process.poll() is not None:
            sys.exit("The run ended before it could be killed.")
        process.kill()
        process.wait()
        inside_save += any(killed.glob("checkpoints/*.orbax-checkpoint-tmp*"))
    reached = latest(killed)
    for out in (killed, folder / "whole"):
        if start(out, steps, steps).wait():
            sys.exit(f"The run in {out} failed.")
    same = len({trees.digest(weights.read(out).theta) for out in (killed, folder / "whole")}) == 1
    points = (
        EventAccumulator(str(killed), size_guidance={"scalars": 0})
        .Reload()
        .Scalars("train/meta_loss")
    )
    once = [point.step for point in points] == list(range(1, steps + 1))
    print(f"{kills} kills, {inside_save} inside a save, up to step {reached} of {steps}")
    print(f"identical weights: {same}; one point per step: {once}")
    return same and once


def memory(out: Path, steps: int) -> bool:
    process, megabytes = start(out, steps, steps // 20), {}
    watched = psutil.Process(process.pid)
    while process.poll() is None:
        if (step := latest(out)) not in megabytes and 0 < step < steps:
            megabytes[step] = watched.memory_info().rss / 2**20
        time.sleep(0.05)
    first, *_, last = sorted(megabytes)[1:]
    print(f"memory: {megabytes[first]:.0f} MB at step {first}, {megabytes[last]:.0f} at {last}")
    return process.returncode == 0 and megabytes[last] < 1.05 * megabytes[first]


def main(kills: int = 20, memory_steps: int = 20_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        passed = memory(Path(folder) / "long", memory_steps), kill_and_resume(Path(folder), kills)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    tyro.cli(main)
