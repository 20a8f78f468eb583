"""The command line in real processes: signals, kills, and two hosts on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
from helpers import DATA, assert_close, scalars, start_cli, stored_theta

from metaopt import cli
from metaopt._util import trees
from metaopt.outer_train.checkpoints import steps_in

TASK = f"{DATA}/bowl.py:task"
TRAIN = f"train --optimizer learnable_sgdm --tasks {TASK} --pairs 3 --window 4"
TRAIN = [
    *TRAIN.split(),
    "--min-horizon=5",
    "--max-horizon=12",
    "--devices=2",
    "--checkpoint-every=20",
    "--evaluate-every=7",
    "--sigma=0.02",
    "--outer-rate=0.003",
]
BENCHMARK = f"benchmark --optimizers sgd --references sgd --tasks {TASK}".split()
BENCHMARK += ["--steps=8", "--seeds=3", "--devices=2"]
ENDLESS = ["--outer-steps", 10**6]

pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    started = []

    def start_one(*arguments, **options):
        started.append(start_cli(*arguments, **options))
        return started[-1]

    yield start_one
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def finish(process, status=0):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == status, output
    return output


def latest(out):
    return max(steps_in(out / "checkpoints"), default=0)


def wait_for_checkpoint(process, out):
    known, deadline = latest(out), time.monotonic() + 240
    while latest(out) == known:
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_sigterm_saves_and_kill_loses_nothing(start, tmp_path):
    out = tmp_path / "stopped"
    process = start(*TRAIN, *ENDLESS, "--out", out)
    wait_for_checkpoint(process, out)
    process.send_signal(signal.SIGTERM)
    output = finish(process, 130)
    assert f"Saved at outer step {latest(out)}." in output
    process = start(*TRAIN, *ENDLESS, "--out", out)
    wait_for_checkpoint(process, out)
    process.kill()
    process.wait()
    steps = latest(out) + 30
    for folder in (out, tmp_path / "whole"):
        assert cli.main([*TRAIN, "--outer-steps", str(steps), "--out", str(folder)]) == 0
    assert trees.digest(stored_theta(out)) == trees.digest(stored_theta(tmp_path / "whole"))
    for tag in ("train/meta_loss", "gain/mean"):
        assert scalars(out, tag) == scalars(tmp_path / "whole", tag)


def two_hosts(start, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        hosts = ["--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return [start(*arguments, *hosts, "--process-id", index, env=environment) for index in (0, 1)]


def test_two_hosts_train_like_one_and_survive_a_lost_host(start, tmp_path):
    out = tmp_path / "two"
    survivor, victim = two_hosts(start, *TRAIN, *ENDLESS, "--out", out)
    wait_for_checkpoint(survivor, out)
    victim.kill()
    survivor.communicate(timeout=90)
    assert survivor.returncode != 0
    steps = ["--outer-steps", str(latest(out) + 10)]
    for process in two_hosts(start, *TRAIN, *steps, "--out", out):
        finish(process)
    assert len(list(out.glob("events.*"))) == 2  # one for each start
    assert cli.main([*TRAIN, *steps, "--out", str(tmp_path / "one")]) == 0
    assert_close(stored_theta(out), stored_theta(tmp_path / "one"))


def test_two_hosts_benchmark_like_one(start, tmp_path):
    outputs = [
        finish(process) for process in two_hosts(start, *BENCHMARK, "--out", tmp_path / "two")
    ]
    assert ["Speed-up" in output for output in outputs] == [True, False]
    assert cli.main([*BENCHMARK, "--out", str(tmp_path / "one")]) == 0
    one, two = (
        json.loads((tmp_path / n / "results.json").read_text())["cells"][0] for n in ("one", "two")
    )
    assert_close(one["outcome"]["curves"], two["outcome"]["curves"])


def test_a_reader_that_leaves_stops_the_run_after_it_has_saved(start, tmp_path):
    process = start(*TRAIN, *ENDLESS, "--checkpoint-every", 10**6, "--out", tmp_path)
    process.stdout.close()
    assert process.wait(timeout=240) == 130
    assert latest(tmp_path) > 0 and stored_theta(tmp_path)


def test_ctrl_c_while_compiling_exits_with_130(start, tmp_path):
    environment = {"JAX_ENABLE_COMPILATION_CACHE": "0", "JAX_LOG_COMPILES": "1"}
    command = ["train", "--tasks=quadratic", "--devices=1", "--outer-steps=1", "--out", tmp_path]
    process = start(*command, env=os.environ | environment)
    # The last to be lowered. Python takes two signals that arrive during a lowering for one.
    assert any("MLIR module conversion jit(final_scores)" in line for line in process.stdout)
    for _ in range(2):
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    assert "Interrupted" in finish(process, 130)


def test_a_damaged_entry_of_the_compilation_cache_is_repaired_once(tmp_path):
    script = "import jax, metaopt; metaopt.devices.configure(); print(jax.jit(abs)(-2))"
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def run():
        command = [sys.executable, "-c", script]
        return subprocess.check_output(
            command, env=environment, stderr=subprocess.STDOUT, text=True
        )

    assert run() == "2\n"
    (entry,) = tmp_path.glob("jit_abs-*")
    entry.write_bytes(entry.read_bytes()[:50])
    assert "Replacing the compilation cache's damaged entry" in run()
    assert run() == "2\n" and entry.stat().st_size > 50
