"""What a checkpoint accepts, and what it refuses."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, PLAIN, assert_close, scalars

import metaopt
from metaopt import MetaoptError
from metaopt._rules import precision
from metaopt._run.mesh import Mesh
from metaopt._util import packed, trees
from metaopt.outer_train import checkpoints, step
from metaopt.outer_train.checkpoints import Checkpoints

PAIRS = 3
MINE = """
import dataclasses
import jax.numpy as jnp
import metaopt


@dataclasses.dataclass
class Rate(metaopt.base.LearnedOptimizer):
    def init(self, key):
        return {"log_rate": jnp.float32(-3)}

    def opt_fn(self, theta):
        return metaopt.baselines.SGD(jnp.exp(theta["log_rate"]))
"""


def stored(folder, tree, devices):
    """A state whose particles are `tree` times their index, packed, and its checkpoints."""
    mesh = Mesh(devices)
    scale = jax.vmap(
        lambda i: packed.Packed.of(jax.tree.map(lambda x: (x * i).astype(x.dtype), tree))
    )
    particles = [jax.jit(scale)(np.arange(mesh.padded(PAIRS))), ()]
    state = step.State(mesh.replicate({"theta": np.float32(7)}), mesh.shard(particles))
    return state, Checkpoints(folder, mesh, state, PAIRS, keep=2)


TREE = {"m": np.ones((3, 4), "float32"), "v": np.arange(5, dtype="float32")}
TREE |= {"flag": np.array(True), "half": np.ones(3, jnp.bfloat16), "none": np.ones(0, "int32")}


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 4)])
def test_particles_come_back_on_another_device_count(before, after, tmp_path):
    state, store = stored(tmp_path, TREE, before)
    store.save(1, state, {"note": 1})
    expected, store = stored(tmp_path, TREE, after)
    found = store.restore()
    assert (found.step, found.notes, found.state.shared) == (1, {"note": 1}, {"theta": 7})
    real = (jax.tree.map(lambda x: x[:PAIRS], s.particles) for s in (found.state, expected))
    assert len(set(map(trees.digest, real))) == 1


def test_other_leaves_of_the_same_packed_length_are_refused(tmp_path):
    state, store = stored(tmp_path, {"m": jnp.ones((3, 4)), "v": jnp.ones(5)}, 2)
    store.save(1, state, {})
    with pytest.raises(MetaoptError, match=r"particles/0/m was float32\[3, 4\] and is now absent"):
        stored(tmp_path, {"a": jnp.ones(5), "w": jnp.ones((4, 3))}, 2)[1].restore()


def test_a_state_without_master_weights_gets_zeros_for_them(tmp_path):
    old = {"params": np.ones(3, jnp.bfloat16), "rule_state": {"m": np.ones(3, "float32")}}
    old["z"] = np.ones(2, "float32")
    state, store = stored(tmp_path, old, 2)
    store.save(1, state, {})
    new = old | {"rule_state": precision.MasterState(old["rule_state"], np.ones(3, "float32"))}
    found = stored(tmp_path, new, 2)[1].restore().state.particles[0]
    second = jax.tree.map(lambda x: x[2], found).unpack(new)
    assert second["rule_state"].master.tolist() == [0, 0, 0]
    assert second["rule_state"].rule["m"].tolist() == [2, 2, 2] and second["z"].tolist() == [2, 2]


def test_another_optimizer_state_from_an_older_release_restarts_the_episodes(tmp_path):
    state, store = stored(tmp_path, {"rule_state": np.ones((2, 3), "float32")}, 1)
    store.save(1, state, {})
    _, store = stored(tmp_path, {"rule_state": np.ones((3, 2), "float32")}, 1)
    with pytest.raises(MetaoptError, match="has changed"):
        store.restore()
    (tmp_path / "000000001/checkpoint.json").write_text('{"format_version": 2}')
    with pytest.warns(UserWarning, match="the episodes start again"):
        assert store.restore().state == ({"theta": 7}, [])


@pytest.mark.parametrize("part", ["index", "arrays"])
def test_content_that_reads_but_is_not_what_was_saved_is_noticed(part, tmp_path):
    state, store = stored(tmp_path, TREE, 2)
    for number in (1, 2):
        store.save(number, state, {"seconds": 5})
    first, second = (tmp_path / f"{number:09d}" / part for number in (1, 2))
    if part == "index":
        text = (second / "metadata").read_text()
        (second / "metadata").write_text(text.replace('"seconds": 5', '"seconds": 6'))
    else:
        shutil.rmtree(second)
        shutil.copytree(first, second)
    with pytest.warns(UserWarning, match="damaged checkpoint 2: .* checksum"):
        assert store.restore().step == 1


def test_a_newer_checkpoint_asks_for_an_upgrade(tmp_path):
    (tmp_path / "000000001").mkdir()
    newer = json.dumps({"format_version": checkpoints.FORMAT_VERSION + 1})
    (tmp_path / "000000001/checkpoint.json").write_text(newer)
    with pytest.raises(MetaoptError, match="Upgrade metaopt"):
        stored(tmp_path, TREE, 1)[1].restore()


@pytest.mark.slow
def test_format_1_with_other_inner_states_keeps_theta_and_restarts_episodes(tmp_path, monkeypatch):
    run = shutil.copytree(DATA / "format_1/run", tmp_path / "run")
    theta = metaopt.learned.weights.read(run).theta
    (tmp_path / "bowl.py").write_text(
        (DATA / "bowl.py").read_text().replace("jnp.zeros(2), None", "jnp.zeros((1, 2, 2)), None")
    )
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="the episodes start again"):
        same = metaopt.train(run / "recipe.toml", out=run, progress=False)
        further = metaopt.train(run / "recipe.toml", out=run, outer_steps=4, progress=False)
    assert_close(same.theta, theta)
    rate = metaopt.Recipe.read(run / "recipe.toml").outer_rate
    assert 0 < further.theta["learning_rate"] - theta["learning_rate"] < 1.1 * rate
    assert [number for number, _ in scalars(run, "train/meta_loss")] == [4]


@pytest.mark.slow
def test_edited_code_is_refused_but_a_comment_a_route_or_an_upgrade_is_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bowl = (DATA / "bowl.py").read_text()

    def train(steps, task=bowl, optimizer=MINE, **changes):
        (tmp_path / "bowl.py").write_text(task)
        (tmp_path / "mine.py").write_text(optimizer)
        recipe = {"tasks": "bowl.py:task", "optimizer": "mine.py:Rate", "pairs": 2, "window": 2}
        recipe |= PLAIN
        return metaopt.train(out="run", outer_steps=steps, progress=False, **recipe | changes)

    train(1)
    with pytest.raises(MetaoptError, match=r"The code of bowl\.py:task has changed"):
        train(2, task=bowl.replace("** 2) / 4", "** 2) / 4 + 0.3 * jnp.sum(params**2)"))
    with pytest.raises(MetaoptError, match="The code of the optimizer has changed"):
        train(2, optimizer=MINE.replace("jnp.exp(", "1.01 * jnp.exp("))
    monkeypatch.setenv("METAOPT_ROUTE", "accelerator")
    assert train(2, task=bowl.replace("/ 4", "* 0.25  # the same"), devices=1).step == 2
    monkeypatch.setattr(jax, "__version__", "99")
    with pytest.warns(UserWarning, match="may be due to .* JAX 99"):
        assert train(3, task=bowl.replace("/ 4", "/ 5"), devices=1).step == 3
