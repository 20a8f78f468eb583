"""FSDP2 and DDP in real processes on loopback, against one process. The file is its own worker."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
nn, dist = torch.nn, torch.distributed

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import metaopt.torch  # noqa: E402
from metaopt import baselines  # noqa: E402

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "pretrained": metaopt.pretrained,
    "muon": lambda: baselines.get("muon", learning_rate=0.02, clip_norm=0.1, ema=0.5),
    "shampoo": lambda: baselines.Shampoo(0.01, update_every=2, block_size=5),
}


def make_model():
    """Returns a model whose shards are uneven, and in the last layer empty."""
    torch.manual_seed(0)
    hidden = [nn.Sequential(nn.Linear(25, 35), nn.Tanh(), nn.Linear(35, 25)) for _ in range(2)]
    return nn.Sequential(nn.Embedding(13, 25), *hidden, nn.LayerNorm(25), nn.Linear(25, 1))


def train(model, optimizer, steps, rank=0, size=1):
    optimizer.train()
    for step in steps:
        tokens = torch.randint(13, (24,), generator=torch.Generator().manual_seed(step))[rank::size]
        optimizer.zero_grad()
        (model(tokens)[:, 0] - tokens.sin()).square().mean().backward()
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
    with torch.no_grad():
        model(tokens)  # this leaves FSDP2's root with whole copies of its weights
    optimizer.eval()
    return counter.get_total_flops()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def state_size(optimizer):
    tensors = [x for entry in optimizer.state.values() for x in entry.values() if x.ndim > 1]
    return sum((x.to_local() if hasattr(x, "to_local") else x).numel() for x in tensors)


def work(folder, rank, size, jobs):
    dist.init_process_group(
        "gloo", f"file://{folder}/store{size}", timedelta(minutes=5), world_size=size, rank=rank
    )
    for job in jobs:
        how, name = job.split(":")
        model = make_model()
        if how == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            axes = {"replicas": 1, "shards": size} if how == "hsdp" else {"shards": size}
            mesh = init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))
            for part in model[1], model[2], model:
                fully_shard(part, mesh=mesh)
        optimizer = metaopt.torch.Optimizer(model, OPTIMIZERS[name](), 20)
        if how == "resume":
            saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.load(saved, checkpoint_id=f"{folder}/{name}")
            set_state_dict(
                model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"]
            )
        else:
            train(model, optimizer, range(3), rank, size)
        if how == "fsdp":
            saved = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.save(saved, checkpoint_id=f"{folder}/{name}")
        flops = train(model, optimizer, range(3, 6), rank, size)
        weights = [whole(tensor) for tensor in model.state_dict().values()]
        torch.save([weights, flops, state_size(optimizer)], f"{folder}/{job}{rank}.pt")
    dist.destroy_process_group()


def launch(folder, size, *jobs):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, folder, rank, size, *jobs] for rank in range(size)]
    workers = [subprocess.Popen(list(map(str, command)), env=environment) for command in commands]
    try:
        assert [worker.wait(600) for worker in workers] == [0] * size
    finally:
        for worker in workers:
            worker.kill()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(folder, 2, "ddp:pretrained", "hsdp:muon", *(f"fsdp:{name}" for name in OPTIMIZERS))
    launch(folder, 3, "resume:pretrained", "resume:muon")
    return folder


@pytest.mark.parametrize(
    ("name", "ways"),
    [("pretrained", "fsdp ddp resume"), ("muon", "fsdp hsdp resume"), ("shampoo", "fsdp")],
)
def test_processes_share_the_work_and_take_one_processs_steps(folder, name, ways):
    model = make_model()
    optimizer = metaopt.torch.Optimizer(model, OPTIMIZERS[name](), 20)
    flops, expected = train(model, optimizer, range(6)), list(model.state_dict().values())
    # Shampoo's inverse roots magnify the rounding of a gradient that is summed in another order.
    tolerance = 5e-4 if name == "shampoo" else 1e-4
    for how in ways.split():
        results = [torch.load(path) for path in sorted(folder.glob(f"{how}:{name}?.pt"))]
        assert len(results) == 2 + (how == "resume")
        for weights, own_flops, own_state in results:
            torch.testing.assert_close(weights, expected, rtol=1e-3, atol=tolerance)
            torch.testing.assert_close(weights, results[0][0], rtol=0, atol=0)
            assert 0 < own_flops < 0.75 * flops
            assert how == "ddp" or name == "shampoo" or own_state < 0.8 * state_size(optimizer)


if __name__ == "__main__":
    work(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
