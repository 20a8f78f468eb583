"""What the PyTorch bridge promises only on a GPU."""

import copy

import pytest

import metaopt

torch = pytest.importorskip("torch")
nn, dist = torch.nn, torch.distributed

from metaopt.torch import Optimizer  # noqa: E402

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")


def network(device="cuda"):
    torch.manual_seed(0)
    hidden = [nn.Sequential(nn.Linear(192, 192), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(nn.Embedding(50, 192), *hidden, nn.Linear(192, 50)).to(device)


def backward(model, step):
    tokens = torch.randint(50, (256,), generator=torch.Generator().manual_seed(step))
    tokens = tokens.to(next(model.parameters()).device)
    model.zero_grad()
    (loss := nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % 50)).backward()
    return loss.item()


def train(model, optimizer, steps):
    for step in steps:
        backward(model, step)
        optimizer.step()
    return backward(model, 99)


def shipped(model):
    return model, Optimizer(model, metaopt.pretrained(), 20)


@pytest.fixture(scope="module")
def on_cpu():
    return train(*shipped(network("cpu")), range(12))


def test_a_run_follows_its_model_and_its_checkpoint_between_devices(on_cpu):
    model, optimizer = shipped(network("cpu"))
    train(model, optimizer, range(4))
    train(model.cuda(), optimizer, range(4, 8))
    saved = optimizer.state_dict()
    for device in "cpu", "cuda":
        twin, resumed = shipped(copy.deepcopy(model).to(device))
        resumed.load_state_dict(saved)
        assert train(twin, resumed, range(8, 12)) == pytest.approx(on_cpu, rel=2e-3)


def test_a_step_never_waits_for_the_gpu():
    model, optimizer = shipped(network())
    train(model, optimizer, range(4))
    before = model[-1].weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(model[-1].weight, before)


def test_a_step_can_be_part_of_the_users_cuda_graph():
    (model, optimizer), (twin, plain) = shipped(network()), shipped(network())
    train(model, optimizer, range(4))
    train(twin, plain, range(4))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(3):
        graph.replay()
        plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_step_compiles_to_the_gpus_kernels(on_cpu):
    model, optimizer = shipped(network())
    optimizer.step = torch.compile(optimizer.step, fullgraph=True)
    assert train(model, optimizer, range(12)) == pytest.approx(on_cpu, rel=2e-3)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_it_steps_a_model_that_nccl_serves(how, on_cpu, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        model = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": fully_shard}[how](network())
        assert train(*shipped(model), range(12)) == pytest.approx(on_cpu, rel=2e-3)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.filterwarnings("ignore")
def test_trainer_in_mixed_precision_learns_as_in_float32(precision, tmp_path):
    transformers = pytest.importorskip("transformers")

    def final_loss(**options):
        transformers.set_seed(0)
        config = transformers.GPT2Config(vocab_size=11, n_embd=32, n_layer=2, n_head=2)
        rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))] * 64
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            transformers.TrainingArguments(tmp_path, max_steps=40, report_to=[], **options),
            train_dataset=rows,
            optimizer_cls_and_kwargs=(Optimizer, {"opt": metaopt.pretrained()}),
        )
        trainer.train()
        return trainer.evaluate(rows)["eval_loss"]

    exact = final_loss()
    assert exact < 1.5
    assert final_loss(**{precision: True}) == pytest.approx(exact, abs=0.1)
