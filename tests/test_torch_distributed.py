"""FSDP2 and DDP in real processes on loopback, against one process. The file is its own worker."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
nn, dist = torch.nn, torch.distributed

import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint import state_dict as checkpoint  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import metaopt.torch  # noqa: E402
from metaopt import baselines  # noqa: E402
from metaopt.torch import _tensors  # noqa: E402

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


def through_rank_zero(model, optimizer, name, rank):
    """Gathers the whole state in one process, and sends it from there to a new optimizer."""
    options = checkpoint.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    saved = checkpoint.get_optimizer_state_dict(model, optimizer, options=options)
    new = metaopt.torch.Optimizer(model, OPTIMIZERS[name](), 20)
    checkpoint.set_optimizer_state_dict(model, new, {} if rank else saved, options=options)
    return new


def in_trainer(folder, name, is_sharded=False, resume=None):
    """Returns the evaluation losses of a tiny Llama. Its rows are alike, as is then each shard."""
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 16, "intermediate_size": 25}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    options = {"max_steps": 6, "save_steps": 3, "eval_steps": 2, "eval_strategy": "steps"}
    if is_sharded:  # on CPUs, Trainer cannot resume from a whole model, even with AdamW
        sharding = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
        options |= {"fsdp": True, "fsdp_config": sharding}
    rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(12) % 7)] * 96
    trainer = transformers.Trainer(
        transformers.LlamaForCausalLM(config),
        transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **options),
        train_dataset=rows,
        eval_dataset=rows[:16],
        optimizer_cls_and_kwargs=(metaopt.torch.Optimizer, {"opt": OPTIMIZERS[name]()}),
    )
    trainer.train(resume_from_checkpoint=resume)
    assert hasattr(trainer.model.lm_head.weight, "device_mesh") == is_sharded
    return [row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row]


def in_sharded_trainer(folder, name, rank, size):
    """Accelerate turns FSDP on only for accelerators, so this makes it do so for CPUs."""
    from accelerate.state import AcceleratorState, DistributedType

    def start(state, *arguments, fsdp_plugin=None, **options):
        original(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {key: str(value) for key, value in place.items()}
    original, out = AcceleratorState.__init__, f"{folder}/trainer_{name}"
    with mock.patch.object(AcceleratorState, "__init__", start):
        return [in_trainer(out, name, True, at) for at in (None, f"{out}/checkpoint-3")]


def work(folder, rank, size, jobs):
    dist.init_process_group(
        "gloo", f"file://{folder}/store{size}", timedelta(minutes=5), world_size=size, rank=rank
    )
    for job in jobs:
        how, name = job.split(":")
        if how == "trainer":
            torch.save(in_sharded_trainer(folder, name, rank, size), f"{folder}/{job}{rank}.pt")
            continue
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
            saved = dict(zip("mo", checkpoint.get_state_dict(model, optimizer), strict=True))
            dcp.load(saved, checkpoint_id=f"{folder}/{name}")
            checkpoint.set_state_dict(
                model, optimizer, model_state_dict=saved["m"], optim_state_dict=saved["o"]
            )
        else:
            train(model, optimizer, range(3), rank, size)
        if how == "fsdp":
            saved = dict(zip("mo", checkpoint.get_state_dict(model, optimizer), strict=True))
            dcp.save(saved, checkpoint_id=f"{folder}/{name}")
        if how == "gathered":
            optimizer = through_rank_zero(model, optimizer, name, rank)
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
    others = "ddp:pretrained", "hsdp:muon", "gathered:pretrained", "gathered:muon"
    launch(folder, 2, *others, *(f"fsdp:{name}" for name in OPTIMIZERS))
    launch(folder, 3, "resume:pretrained", "resume:muon")
    return folder


@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("pretrained", "fsdp ddp resume gathered"),
        ("muon", "fsdp hsdp resume gathered"),
        ("shampoo", "fsdp"),
    ],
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
            if how != "ddp" and name != "shampoo" and _tensors.SPLITS_UNEVENLY:
                assert own_state < 0.8 * state_size(optimizer)


def test_trainer_under_fsdp2_takes_one_processs_steps_and_resumes_exactly(tmp_path):
    pytest.importorskip("transformers")
    launch(tmp_path, 2, "trainer:pretrained", "trainer:muon")
    for name in "pretrained", "muon":
        losses, resumed = torch.load(tmp_path / f"trainer:{name}0.pt")
        assert losses == resumed
        assert losses[-1] < losses[0] - 0.01
        # Another batch size of these rows changes only the rounding, and moves a loss by 2e-5.
        assert losses == pytest.approx(in_trainer(tmp_path / name, name), rel=1e-4)


if __name__ == "__main__":
    work(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
