"""Clusters, from mocked environments. Nothing here opens a socket."""

import os
import subprocess
from unittest import mock

import jax
import pytest
from helpers import ROOT

from metaopt import MetaoptError, devices

EIGHT = "0,1,2,3,4,5,6,7"
SLURM = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "3", "SLURM_LOCALID": "3"}
SLURM |= {"SLURM_NODEID": "0", "SLURM_STEP_TASKS_PER_NODE": "4(x2)", "CUDA_VISIBLE_DEVICES": EIGHT}
ALONE = {"SLURM_STEP_TASKS_PER_NODE": "1(x8)", "SLURM_LOCALID": "0", "SLURM_NODEID": "3"}
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3"}
OPEN_MPI_5 |= {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
ADDRESS = "127.0.0.1:9900"


@pytest.fixture
def connect():
    """Returns the call that JAX would have got."""

    def connect_in(environment, *arguments):
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.object(jax.distributed, "initialize", autospec=True) as initialize,
        ):
            devices.connect(*arguments)
        return initialize.call_args

    return connect_in


@pytest.mark.parametrize(
    ("changes", "gpus"),
    [
        (ALONE, list(range(8))),
        (ALONE | {"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"SLURM_GPUS_PER_TASK": "1", "CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"SLURM_TRES_PER_TASK": "gres/gpu:4", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [0, 1, 2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [3]),
        ({}, [6, 7]),
        (ALONE | {"SLURM_STEP_TASKS_PER_NODE": "2(x3),1(x2)"}, list(range(8))),
        ({"JAX_LOCAL_DEVICE_IDS": "5"}, None),
    ],
)
def test_slurm_tasks_use_all_visible_gpus_between_them(changes, gpus, connect):
    call = connect(SLURM | changes)
    assert call.args == (None, 8, 3) and call.kwargs["local_device_ids"] == gpus


def test_open_mpi_5_asks_for_the_coordinator_alone(connect):
    with pytest.raises(MetaoptError, match="Pass --coordinator HOST:PORT"):
        connect(OPEN_MPI_5)
    call = connect(SLURM | OPEN_MPI_5, ADDRESS)
    assert call.args == (ADDRESS, 4, 3) and call.kwargs["local_device_ids"] == [4, 5, 6, 7]
    assert connect(OPEN_MPI_5 | {"JAX_COORDINATOR_ADDRESS": ADDRESS}).args == (ADDRESS, 4, 3)


def test_one_process_connects_to_nothing(connect):
    assert connect({"SLURM_STEP_NUM_TASKS": "1", "OMPI_COMM_WORLD_SIZE": "1"}) is None
    with pytest.raises(MetaoptError, match="together"):
        connect({}, ADDRESS)


def test_the_coordinator_listens_where_it_is_told_to(connect):
    other = "127.0.0.1:9901"
    for environment, expected in [({}, ADDRESS), ({"JAX_COORDINATOR_BIND_ADDRESS": other}, other)]:
        assert connect(environment, ADDRESS, 2, 0).kwargs["coordinator_bind_address"] == expected


def test_several_hosts_keep_only_a_cache_that_the_user_chose(connect, tmp_path):
    key = "jax_compilation_cache_dir"
    before, default = jax.config.values[key], str(tmp_path / "metaopt" / "compiled")
    try:
        for folder, kept in [(default, None), (before, before)]:
            jax.config.update(key, folder)
            connect(SLURM | {"XDG_CACHE_HOME": str(tmp_path)})
            assert jax.config.values[key] == kept
    finally:
        jax.config.update(key, before)


@pytest.mark.parametrize(
    ("status", "expected"), [(130, (0, "requeue 42\n")), (0, (0, "")), (2, (2, ""))]
)
def test_the_slurm_script_requeues_only_a_run_that_saved_and_stopped(status, expected, tmp_path):
    for name, body in {"srun": f"exit {status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = subprocess.run(
        ["bash", ROOT / "scripts/slurm.sbatch", "recipe.toml", "out"],
        env={"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "SLURM_JOB_ID": "42"},
        capture_output=True,
        text=True,
    )
    assert (job.returncode, job.stdout) == expected
