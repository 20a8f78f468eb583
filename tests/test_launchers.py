"""Clusters, from mocked environments. Only the last test opens a socket, and on loopback."""

import os
import socket
import subprocess
import sys
from unittest import mock

import jax
import pytest
from helpers import ROOT
from jax._src.clusters import cloud_tpu_cluster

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


@pytest.mark.parametrize(
    ("host", "addresses", "environment", "listens_on"),
    [
        ("node0", ["127.0.1.1"], {}, "[::]"),
        ("node0.cluster", ["127.0.0.1", "::1"], {}, "[::]"),
        ("node0", ["192.0.2.7"], {}, "node0"),
        ("node0", ["127.0.1.1", "192.0.2.7"], {}, "node0"),
        ("node0", ["127.0.1.1"], {"JAX_COORDINATOR_BIND_ADDRESS": "node0:9900"}, "node0"),
        ("node0", ["127.0.1.1"], OPEN_MPI_5 | {"OMPI_COMM_WORLD_SIZE": "2"}, "node0"),  # one host
        *(
            (host, ["127.0.0.1"], {}, host)
            for host in ("127.0.1.1", "127.1", "[::1]", "LocalHost", "localhost.localdomain")
        ),
    ],
)
def test_the_coordinator_listens_widely_only_if_its_name_hides_its_address(
    host, addresses, environment, listens_on, connect, monkeypatch
):
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (a, 0)) for a in addresses]
    )
    call = connect(environment, f"{host}:9900", 2, 0)
    assert call.args[0] == f"{host}:9900"
    assert call.kwargs["coordinator_bind_address"] == f"{listens_on}:9900"


POD = {"agent-worker-number": "1", "worker-network-endpoints": "a,b", "tpu-env": ""}
ONE_HOST = POD | {"worker-network-endpoints": "a"}


@pytest.mark.parametrize(
    ("has_tpu", "metadata", "environment", "joins"),
    [
        (True, POD, {}, True),
        (True, ONE_HOST, {}, False),
        (True, ONE_HOST | {"tpu-env": "MEGASCALE_NUM_SLICES: '2'"}, {}, True),
        (True, POD, {"TPU_PROCESS_BOUNDS": "1,1,1"}, False),
        (True, {"tpu-env": ""}, {"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        (True, {"tpu-env": ""}, {"TPU_PROCESS_ADDRESSES": "a:1,b:1"}, True),
        (True, None, {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        (False, {}, {}, False),
    ],
)
def test_a_tpu_pod_is_detected_as_jax_detects_it(
    has_tpu, metadata, environment, joins, connect, monkeypatch
):
    def get_metadata(key):
        if metadata is None:
            raise ConnectionError
        return metadata[key], 200

    monkeypatch.setattr(cloud_tpu_cluster, "get_metadata", get_metadata)
    monkeypatch.setattr(cloud_tpu_cluster, "running_in_cloud_tpu_vm", has_tpu)
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | {"jax_platforms": None})
    call = connect(environment)
    assert (call and call.args) == ((None, None, None) if joins else None)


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "succeed"),
    [
        ("time.sleep(8)", "pass", True),
        ("time.sleep(600)", "1 / 0", False),
        ("time.sleep(600)", "devices.exit_soon()", False),
    ],
)
def test_a_process_that_ends_waits_for_the_others_unless_it_failed(first, second, succeed):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    setup = "import time; from metaopt import devices; devices._HEARTBEAT_SECONDS = 4"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", f"{setup}; devices.connect({address!r}, 2, {i}); {x}"]
        )
        for i, x in enumerate([first, second])
    ]
    try:
        assert [process.wait(90) == 0 for process in processes] == [succeed] * 2
    finally:
        for process in processes:
            process.kill()
