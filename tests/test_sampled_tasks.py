"""`meta_train@2` and `@3`: what their members sample, and that they are what they say."""

import jax
import numpy as np
import pytest
from helpers import assert_close

from metaopt import MetaoptError, tasks
from metaopt._util import trees
from metaopt.tasks.sampled import catalog

KEY = jax.random.key(0)


def member(name, **values):
    family = tasks.get(name)
    return family.task(family.representative().own._replace(**values))


def rows_of(task, batches):
    """Each row of that many training batches, with its target."""
    keys = jax.random.split(KEY, batches)
    drawn = jax.jit(jax.vmap(task.batch, (None, 0)))(task.data, keys)
    return np.concatenate([np.reshape(drawn[k], (*drawn["x"].shape[:2], -1)) for k in "xy"], -1)


def first_loss(task, data=None):
    batch = jax.tree.map(lambda rows: rows[:512], (data or task.data)["valid"])
    return float(jax.jit(lambda: task.loss(*task.init(KEY), batch, KEY, False)[0])())


def test_a_name_without_a_version_stays_version_1():
    def names(suite):
        return {family.name for family in tasks.from_spec(suite)}

    assert names("meta_train") == names("meta_train@1")
    assert not names("meta_train@2") & names("meta_train@1")
    assert {name.partition("_")[0] for name in names("meta_train@2")} == {
        *("plentiful", "scarce", "long", "tuned")
    }
    with pytest.raises(MetaoptError, match="no version 4; it has 1, 2, 3"):
        tasks.suite("meta_train@4")


def test_it_shares_no_data_with_the_suites_that_judge():
    def data(suite):
        return {f.dataset.name for f in tasks.suite(suite) if hasattr(f, "dataset")}

    trained_on = data("meta_train@2") | {f.dataset.name for f in catalog.MORE_SCARCE.values()}
    judged_on = data("held_out") | data("real_valid@2") | data("real_test@2")
    assert not (trained_on | data("meta_train@3")) & judged_on


@pytest.mark.parametrize("name", ["scarce_table", "scarce_classes"])
def test_a_member_has_the_rows_that_its_epochs_say_and_each_keeps_its_noise(name):
    task = member(name, num_steps=100, epochs=16.0, batch_divisor=2, first_row=0.999, noise=0.2)
    rows = rows_of(task, 100)
    assert len(np.unique(rows[0], axis=0)) <= 32 and (rows[:, :32] == rows[:, 32:]).all()
    assert len(np.unique(rows.reshape(-1, rows.shape[-1]), axis=0)) == 100 * 32 / 16
    assert_close(task.facts(100), tasks.Facts(16, 0))
    assert_close(task.facts(50).epochs, 8)


def test_noise_has_its_stated_size():
    everything = np.arange(2000)
    for name, expected in [("scarce_table", 0.2**2), ("scarce_classes", 0.2 * 7 / 8)]:
        task = member(name, noise=0.2)
        noisy, clean = task.batch_of(task.data, everything, "valid")["y"], task.data["valid"]["y"]
        error = (noisy - clean) ** 2 if name == "scarce_table" else noisy != clean
        assert float(error.mean()) == pytest.approx(expected, rel=0.12)


def test_members_span_their_ranges_and_some_state_no_facts():
    family = tasks.get("scarce_table", rescaling=100)

    def drawn(key):
        task = family.task(family.sample(key))
        return task.own, task.facts(task.num_steps)

    own, facts = jax.device_get(jax.jit(jax.vmap(drawn))(jax.random.split(KEY, 2000)))
    assert own.num_steps.min() == 80 and 590 < own.num_steps.max() <= 600
    assert own.sensitivity.min() < 0.02 and own.sensitivity.max() > 50
    assert set(own.batch_divisor) == {1, 2, 4} and set(own.activation) == {0, 1, 2}
    shares = np.mean([own.sensitivity == 1, own.residual, own.normalized, *np.isnan(facts)], 1)
    assert_close(shares, np.array([0.75, 0.5, 0.5, 0.3, 0.3]), atol=0.04)


def test_rescaled_weights_are_the_same_model_and_other_wiring_is_not():
    plain, rescaled = (member("plentiful_table", sensitivity=x) for x in (1.0, 0.01))
    first = [jax.jit(task.init)(KEY)[0]["linear"]["w"] for task in (plain, rescaled)]
    assert_close(100 * first[0], first[1])
    assert first_loss(rescaled) == pytest.approx(first_loss(plain), rel=1e-5)
    for wiring in ("residual", "normalized"):
        assert (
            abs(first_loss(member("plentiful_table", **{wiring: True})) - first_loss(plain)) > 0.01
        )


@pytest.mark.parametrize("name", ["tuned_domain", "tuned_domain_lora"])
def test_a_start_knows_its_old_domain_better_than_the_new_one(name):
    task = member(name, sensitivity=30.0)
    old, new = first_loss(task, tasks.get(catalog.PRETRAINING["text"]).data), first_loss(task)
    assert old < 0.45 * np.log(96) and old + 0.5 < new
    assert task.facts(10).fine_tuning == 1


def test_a_change_counts_by_the_sensitivity_and_a_new_head_is_random():
    start = catalog.FAMILIES["tuned_images"].start
    first, other = (jax.jit(member("tuned_images").init)(jax.random.key(i))[0] for i in (0, 1))
    is_same = {k: (v == trees.by_path(other)[k]).all() for k, v in trees.by_path(first).items()}
    assert [path for path, same in is_same.items() if not same] == ["linear_1/w"]
    moved = start.weights(jax.tree.map(lambda w: w + 0.01, first), 30.0)
    assert_close(moved["conv"]["w"], first["conv"]["w"] + 0.3)
    assert_close(moved["linear_1"]["w"], first["linear_1"]["w"] + 0.01)
    with pytest.raises(MetaoptError, match="width of a pretrained model"):
        tasks.get("tuned_images", width=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.FAMILIES | catalog.MORE_SCARCE | catalog.EVERY_KIND)
def test_any_member_has_the_shapes_of_the_representative(name):
    family = tasks.get(name)

    def gradient(task):
        return task.gradient(*task.init(KEY), task.batch(family.data, KEY), KEY)

    sampled = jax.eval_shape(lambda key: gradient(family.task(family.sample(key))), KEY)
    assert sampled == jax.eval_shape(lambda: gradient(family.representative()))
