"""Weight files: their checksum, the source that they carry, and what saving may replace."""

import json
import shutil
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import DATA, assert_close, random_tree, trajectory

import metaopt
from metaopt import MetaoptError, learned
from metaopt.learned import resolve, versions, weight_files, weights

KEY = jax.random.key(0)
SGD = learned.get("learnable_sgd")
MLP_FILE = DATA / "reference/mlp.msgpack"
pytestmark = pytest.mark.filterwarnings("error:The weight file will not carry")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", "SECRET-12345")


def save_sgd(path, rate=0.0):
    learned.save(path, SGD, {"learning_rate": np.float32(rate)}, {"seed": 7, 3: [1.5, "é"]})


def test_no_damaged_byte_changes_what_a_file_holds(tmp_path):
    save_sgd("w", -2.5)
    content, expected = (tmp_path / "w").read_bytes(), weight_files.unpack(tmp_path / "w")
    for place in range(len(content)):
        for byte in (0, content[place] ^ 1, content[place] ^ 0x20):
            (tmp_path / "w").write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            try:
                found = weight_files.unpack(tmp_path / "w")
            except MetaoptError:
                continue
            assert found == expected, place


def test_a_file_whose_end_is_zeros_is_refused(tmp_path):
    learned.save("w", *learned.read(learned.PRETRAINED))
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes()[:-1024] + bytes(1024))
    with pytest.raises(MetaoptError, match="damaged: its content does not match its checksum"):
        metaopt.load("w")


def write_without_checksum(path, **changes):
    header = {"format_version": 1, "architecture": "learnable_sgd", "built_in": True}
    header |= {"options": {}, "provenance": {}} | changes
    theta = {"learning_rate": np.zeros((), "float32")}
    safetensors.numpy.save_file(theta, path, {"metaopt": json.dumps(header)})


def test_a_released_file_opens_and_is_still_replaced_by_its_writer():
    write_without_checksum("w")
    assert metaopt.load("w").learning_rate == 1
    for rate in (-1, -2):
        save_sgd("w", rate)
        assert learned.read("w").theta == {"learning_rate": rate}


FOREIGN = {
    "a table": lambda path: path.write_text("a,b\n1,2\n"),
    "a model": lambda path: safetensors.numpy.save_file({"w": np.ones(2)}, path),
    "a released run's weights": lambda path: shutil.copy(versions.FILES[2], path),
    "a run's weights": lambda path: path.write_bytes(weights.serialize(SGD, SGD.init(KEY))),
    "other imported weights": lambda path: learned.import_weights(MLP_FILE, "mlp", path),
    "a folder": lambda path: path.mkdir(),
    "a link": lambda path: path.symlink_to("elsewhere"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_no_file_of_anothers_is_replaced_and_nothing_is_downloaded(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("downloaded"))
    FOREIGN[kind](path := tmp_path / "w")
    before = path.lstat()
    for write in save_sgd, lambda out: learned.import_weights("someone/lopt", "mlp", out):
        with pytest.raises(MetaoptError, match="Choose another name"):
            write(path)
    assert (path.lstat().st_ino, path.lstat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_an_import_can_be_repeated_but_keeps_other_weights_of_the_same_name(tmp_path):
    for step_mult in (0.1, 0.2):
        learned.import_weights(MLP_FILE, "mlp", "w", step_mult=step_mult)
    other = tmp_path / MLP_FILE.name
    other.write_bytes(MLP_FILE.read_bytes()[:-4] + bytes(4))
    with pytest.raises(MetaoptError, match="holds other imported weights"):
        learned.import_weights(other, "mlp", "w")
    assert learned.read("w").architecture.step_mult == 0.2


def test_a_url_is_no_destination(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("downloaded"))
    for write in save_sgd, lambda out: learned.import_weights("someone/lopt", "mlp", out):
        with pytest.raises(MetaoptError, match="Mount the bucket"):
            write("gs://bucket/w.safetensors")
    assert not list(tmp_path.iterdir())


MINE = '''
"""Notes on the SECRET project."""
from __future__ import annotations
import dataclasses, json, os
import jax.numpy as jnp
from metaopt import learned
{top}

params = theta = "SECRET, under names that the class uses for its own variables"

def make_task():
    return "SECRET"

@dataclasses.dataclass(frozen=True)
class Mine(learned.PerTensor):
    sizes: tuple[int, ...] = (1,)

    def init(self, key):
        return {{"rate": jnp.float32(0.5)}}  # a SECRET remark

    def start_tensor(self, theta, param, kind):
        return ()

    def step_tensor(self, theta, state, tensor):
        return theta["rate"] * sum(self.sizes) * ({factor}) * tensor.grad, state

open("ran", "a").write("SECRET")
'''
HELPERS = """
import jax.numpy as jnp
KEY, BASE = "SECRET", 2
def three(): return _one() + jnp.float32(BASE)
def _one(): return 1
def unused(): return "SECRET"
"""


def save_mine(folder, top="", factor="3", **options):
    (folder / "own/tools").mkdir(parents=True)
    (folder / "own/tools/__init__.py").write_text("from .helpers import three as drei")
    (folder / "own/tools/helpers.py").write_text(HELPERS)
    (folder / "own/my.py").write_text(MINE.format(top=textwrap.dedent(top), factor=factor))
    (folder / "config.json").write_text('{"factor": 3, "token": "SECRET"}')
    architecture = resolve.architecture("own/my.py:Mine:sizes=(1,3)")
    learned.save("w", architecture, architecture.init(KEY), **options)
    return architecture


def assert_steps_by_6(optimizer):
    grads = random_tree({"b": (3,)}, steps=(1,))["b"]
    assert_close(trajectory(optimizer, np.zeros(3, "float32"), grads), -6 * grads)


@pytest.mark.parametrize(
    ("top", "factor"),
    [
        ("FACTOR = 1\nFACTOR += 2", "FACTOR"),
        ("CONFIG = json.load(open('config.json'))", "CONFIG['factor']"),
        ("CONFIG = {'a': -1, 'b': 'SECRET'}", "CONFIG['a'] ** 2 + CONFIG.get('c', 2)"),
        ("class Config:\n  factor, token = 3, 'SECRET'", "Config.factor"),
        ("CONFIG = {'mode': 'abc', 'b': 'SECRET'}", "len(CONFIG['mode'])"),
        ("from os import environ", "len(environ['TOKEN']) / 4"),
        ("TABLE = jnp.array([1.0, 2.0])", "TABLE.sum()"),
        ("if True:\n  def f(n): return 3 if n else g()\n  def g(): return f(1)", "f(0)"),
        ("from tools.helpers import three", "three()"),
        ("from tools.helpers import *", "three()"),
        ("import tools.helpers", "tools.helpers.three()"),
        ("from tools import drei, helpers", "drei() * helpers.BASE / 2"),
    ],
)
def test_a_file_carries_what_its_architecture_needs_and_no_more(top, factor, tmp_path):
    save_mine(tmp_path, top, factor)
    assert b"SECRET" not in (tmp_path / "w").read_bytes()
    assert "tools" not in learned.read_source("w")
    assert_steps_by_6(metaopt.load("w", trust_source=True))
    assert (tmp_path / "ran").read_text() == "SECRET"  # once, for the SPEC


@pytest.mark.parametrize(
    ("top", "factor", "reason"),
    [
        ("TABLE = {0: 1}\nTABLE[0] = 3", "sum(TABLE.values())", "takes other steps"),
        ("CONFIG = json.load(open('config.json'))", "len(CONFIG) + 1", "use of json"),
        ("TOKEN = os.environ['TOKEN']", "len(TOKEN) / 4", "use of os"),
        ("def f():\n  from tools import drei\n  return drei()", "f()", "to the top of its file"),
        ("from tools import drei\ndef _one(): return 1", "drei() * _one()", "different meanings"),
    ],
)
def test_a_source_that_would_not_do_the_same_is_left_out(top, factor, reason, tmp_path):
    with pytest.warns(UserWarning, match=f"will not carry the source of Mine.*{reason}"):
        architecture = save_mine(tmp_path, top, factor)
    with pytest.raises(MetaoptError, match=r"no source\. Supply the class"):
        metaopt.load("w", trust_source=True)
    assert b"SECRET" not in (tmp_path / "w").read_bytes()
    assert_steps_by_6(metaopt.load("w", architecture))


def test_the_source_can_be_withheld(tmp_path):
    save_mine(tmp_path, include_source=False)
    assert b"step_tensor" not in (tmp_path / "w").read_bytes()


def test_a_source_runs_only_if_it_is_trusted(tmp_path):
    text = "open('ran', 'w')\nfrom metaopt.learned.published.hyperparameters import LearnableSGD"
    write_without_checksum("w", architecture="LearnableSGD", built_in=False, source=text)
    for attempt in (
        lambda: metaopt.load("w"),
        lambda: learned.read("w"),
        lambda: resolve.optimizer("w:trust_source=false"),
    ):
        with pytest.raises(MetaoptError, match=r"read_source\('w'\).*w:trust_source=true"):
            attempt()
    with pytest.raises(MetaoptError, match="must be true or false"):
        resolve.optimizer("w:trust_source=no")
    assert learned.read_source("w") == text and learned.read("w", SGD).architecture == SGD
    assert not (tmp_path / "ran").exists()
    assert resolve.runs_code("w:trust_source=true") and not resolve.runs_code("w")
    assert resolve.optimizer("w:trust_source=true").architecture == SGD
    assert (tmp_path / "ran").exists()


def test_a_source_cannot_hide_lines_from_its_reader():
    write_without_checksum("w", built_in=False, source="x = 1\r# harmless")
    with pytest.raises(MetaoptError, match="control characters"):
        learned.read_source("w")


def test_weights_from_a_carried_source_carry_it_on(tmp_path):
    save_mine(tmp_path)
    learned.save("again", *learned.read("w", trust_source=True))
    assert learned.read_source("again") == learned.read_source("w")


@pytest.mark.slow
def test_a_script_that_saves_its_own_class_is_not_run_again(tmp_path):
    script = MINE.format(top="", factor="3") + "learned.save('w', Mine((4,)), Mine().init(None))"
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], check=True)
    assert_steps_by_6(metaopt.load("w", trust_source=True))
    assert (tmp_path / "ran").read_text() == "SECRET"


@pytest.mark.slow
def test_a_colleague_needs_only_the_file_of_a_run(tmp_path):
    save_mine(tmp_path, "from tools import drei", "drei()")
    keys = {"tasks": f"{DATA}/bowl.py:task", "pairs": 1, "outer_steps": 1, "progress": False}
    run = metaopt.train(optimizer="own/my.py:Mine", out="run", evaluate_every=0, **keys)
    shutil.rmtree("own")
    code = "import metaopt; o = metaopt.load('run', trust_source=True)"
    code += "; print(o.update(o.init(0.0), -1.0).params)"
    step = float(subprocess.check_output([sys.executable, "-c", code]))
    assert step == pytest.approx(3 * float(run.theta["rate"]))
    metaopt.train(init_from="run:trust_source=true", out="further", evaluate_every=0, **keys)
    assert learned.read_source("further") == learned.read_source("run")


@pytest.mark.parametrize("build", [metaopt.load, lambda spec: resolve.optimizer(spec).build()])
@pytest.mark.parametrize(
    ("record", "expected"),
    [({"epochs_per_step": 0.25, "fine_tuning": True}, (5, 1)), ({}, (0, 0.5))],
)
def test_weights_that_were_always_told_the_epochs_assume_them(build, record, expected):
    architecture, theta, _ = learned.read(learned.PRETRAINED)
    learned.save("w", architecture, theta, {"always_told_epochs": True} | record)
    with pytest.warns(UserWarning, match="always told the run's epochs"):
        state = jax.jit(build("w").as_optax(20).init)(np.zeros(2, "float32"))
    assert (state.rule.memory.epochs, state.rule.memory.fine_tuning) == expected
