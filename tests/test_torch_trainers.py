"""Hugging Face's Trainer, PEFT and Lightning, with their defaults, against a plain loop."""

import copy
import math

import optax
import pytest

import metaopt
from metaopt import MetaoptError, baselines

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
lightning = pytest.importorskip("lightning")
nn = torch.nn

from metaopt.torch import Optimizer  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Every row is the same, so that a trainer's order of the rows cannot matter.
ROW = {"x": torch.linspace(-1, 2, 4), "labels": torch.tensor([1.0, -2.0])}
ROWS = [ROW] * 32


class Attentive(metaopt.base.Optimizer):
    """Takes steps that depend on the loss, the length of the run and the epochs."""

    needs_loss = needs_num_steps = True

    def rule(self, num_steps):
        def init(params):
            return 0, 1.0 if self.facts is None else self.facts.epochs

        def update(grads, state, params, value, **_):
            rate = 0.01 * value * state[1] * (1 - state[0] / num_steps)
            return optax.tree.scale(-rate, grads), (state[0] + 1, state[1])

        return optax.GradientTransformationExtraArgs(init, update)


def attentive():
    return baselines.EMA(Attentive(), 0.5)


class Net(lightning.LightningModule):
    def __init__(self, opt=None):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.opt = nn.Linear(4, 2), opt

    def forward(self, x, labels):
        return {"loss": 0.05 * (self.head(x) - labels).square().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.log("loss", self(**batch)["loss"])

    def configure_optimizers(self):
        return Optimizer(self, self.opt)


def by_hand(opt, steps, num_steps=None, epochs=None, decay=False):
    model = Net()
    if epochs:
        opt = opt.with_defaults(facts=lambda _: metaopt.tasks.Facts(epochs=float(epochs)))
    optimizer = Optimizer(model, opt, num_steps or steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - decay * step / steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(**ROW)["loss"]).backward()
        optimizer.step(loss=loss)
        scheduler.step()
    optimizer.eval()
    return model


def assert_same(model, other, tolerance=1e-6):
    states = model.state_dict(), other.state_dict()
    torch.testing.assert_close(*states, rtol=0, atol=tolerance, check_device=False)


def hugging_face(folder, model, opt, by="optimizers", rows=ROWS, **options):
    given = {
        "optimizers": (Optimizer(model, opt), None),
        "optimizer_cls_and_kwargs": (Optimizer, {"opt": opt}),
    }
    arguments = transformers.TrainingArguments(folder, report_to=[], **options)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, **{by: given[by]}
    )


@pytest.mark.parametrize("by", ["optimizers", "optimizer_cls_and_kwargs"])
def test_trainer_gives_its_steps_epochs_and_loss_and_resumes_exactly(tmp_path, by):
    options = {"gradient_accumulation_steps": 2, "save_steps": 3, "eval_steps": 2}
    first, second = (
        hugging_face(tmp_path, Net(), attentive(), by, eval_strategy="steps", **options)
        for _ in range(2)
    )
    first.train()
    assert_same(first.model, expected := by_hand(attentive(), 6, epochs=3))
    evaluated = [row["eval_loss"] for row in first.state.log_history if "eval_loss" in row]
    assert evaluated[-1] == pytest.approx(expected(**ROW)["loss"].item(), rel=1e-5)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_same(second.model, first.model, 0)


def test_trainers_scheduler_lowers_only_a_constant_rate(tmp_path):
    decaying = baselines.SGD(baselines.schedules.WarmupLinear(0.1))
    for opt, decay in (
        (baselines.EMA(baselines.SGD(0.1), 0.5), True),
        (baselines.get("adan", learning_rate=0.01), True),
        (decaying, False),
        (baselines.Groups(baselines.SGD(0.1), {"weight": 0.2}), True),
        (baselines.Groups(baselines.SGD(0.1), {"weight": metaopt.pretrained(epochs=3)}), False),
        (baselines.ScheduleFreeAdamW(0.01), False),
    ):
        (trainer := hugging_face(tmp_path, Net(), opt)).train()
        assert_same(trainer.model, by_hand(opt, 12, decay=decay))
    trainer = hugging_face(tmp_path, Net(), decaying, "optimizer_cls_and_kwargs", weight_decay=0.1)
    with pytest.raises(MetaoptError, match="Give weight_decay to opt"):
        trainer.train()


def test_trainer_keeps_the_best_average(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 5, "save_steps": 5}
    options |= {"load_best_model_at_end": True, "greater_is_better": True}
    (trainer := hugging_face(tmp_path, Net(), attentive(), **options)).train()
    trainer.evaluate()
    assert_same(trainer.model, by_hand(attentive(), 5, 12, epochs=3))


def test_the_shipped_optimizer_trains_only_pefts_adapters_and_resumes_exactly(tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    base = transformers.GPT2LMHeadModel(config)
    rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 32

    def trainer():
        model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(task_type="CAUSAL_LM"))
        options = {"rows": rows, "save_steps": 27, "num_train_epochs": 10}
        return hugging_face(tmp_path, model, metaopt.pretrained(), **options)

    first, second = trainer(), trainer()
    before = first.evaluate()["eval_loss"]
    first.train()
    assert first.evaluate()["eval_loss"] < before - 0.01
    assert len(first.optimizer.state) == 2
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-27"))
    assert_same(second.model, first.model, 0)


def fit(folder, opt, resume=None, **options):
    monitor = lightning.pytorch.callbacks.LearningRateMonitor(log_weight_decay=True)
    options["callbacks"] = [monitor, *options.get("callbacks", [])]
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(default_root_dir=folder, devices=1, logger=logger, **options)
    loader = torch.utils.data.DataLoader(ROWS, 8)
    trainer.fit(model := Net(opt), loader, loader, ckpt_path=resume)
    return model, trainer


def test_lightning_gives_its_steps_epochs_and_loss_and_resumes_exactly(tmp_path):
    savers = [
        lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, name, save_top_k=-1, **when)
        for name, when in {"{step}": {"every_n_train_steps": 3}, "{epoch}": {}}.items()
    ]
    options = {"max_epochs": 3, "accumulate_grad_batches": 2}
    model, trainer = fit(tmp_path, attentive(), callbacks=savers, **options)
    assert_same(model, expected := by_hand(attentive(), 6, epochs=3))
    assert trainer.callback_metrics["loss"] == pytest.approx(expected(**ROW)["loss"].item(), 1e-5)
    midway = Net.load_from_checkpoint(tmp_path / "step=3.ckpt")
    assert_same(midway, by_hand(attentive(), 3, 6, epochs=3))
    assert_same(fit(tmp_path, attentive(), tmp_path / "epoch=0.ckpt", **options)[0], model, 0)


def test_lightning_may_run_without_a_number_of_epochs(tmp_path):
    model, _ = fit(tmp_path, attentive(), max_epochs=-1, max_steps=8)
    assert_same(model, by_hand(attentive(), 8, epochs=2))
    stop = lightning.pytorch.callbacks.EarlyStopping("loss", min_delta=9, patience=1)
    model, _ = fit(tmp_path, attentive(), max_epochs=-1, callbacks=[stop])
    assert_same(model, by_hand(attentive(), 8, math.inf))


def test_lightning_finds_an_optimizer_that_was_made_beforehand(tmp_path):
    model = Net()
    optimizer = Optimizer(model, attentive())
    model.configure_optimizers = lambda: optimizer
    trainer = lightning.Trainer(default_root_dir=tmp_path, devices=1, max_epochs=2)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 8))
    assert_same(model, by_hand(attentive(), 8, epochs=2))


def test_lightning_shares_its_max_steps_among_the_optimizers(tmp_path):
    decaying = baselines.SGD(baselines.schedules.WarmupLinear(0.1))

    class Pair(Net):
        def configure_optimizers(self):
            return [Optimizer(part, decaying) for part in (self.head, self.other)]

        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(self(**batch)["loss"])
                optimizer.step()

    model = Pair()
    model.other, model.automatic_optimization = nn.Linear(1, 1), False
    trainer = lightning.Trainer(default_root_dir=tmp_path, devices=1, max_steps=16)
    trainer.fit(model, torch.utils.data.DataLoader(ROWS, 8))
    assert_same(model.head, by_hand(decaying, 8).head)


def test_a_second_gradient_is_refused_where_a_trainer_cannot_repeat_the_whole_batch(tmp_path):
    with pytest.raises(MetaoptError, match="accumulate_grad_batches=1"):
        fit(tmp_path, baselines.SAM(0.1), max_epochs=1, accumulate_grad_batches=2)
    with pytest.raises(MetaoptError, match="Trainer cannot supply"):
        hugging_face(tmp_path, Net(), baselines.SAM(0.1)).train()
