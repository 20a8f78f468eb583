import hashlib

import chex
import jax
import pytest

import metaopt
from metaopt import learned
from metaopt._config import resolve, specs
from metaopt.learned import weights


def test_version_1_is_the_released_file():
    assert hashlib.sha256(weights.VERSIONS[1].read_bytes()).hexdigest()[:16] == "a6abda90fb082fd6"


@pytest.mark.parametrize(
    "build",
    [
        lambda: metaopt.pretrained(version=1, step_size=0.5),
        lambda: metaopt.load("pretrained@1", step_size=0.5),
        lambda: resolve.optimizer("Pretrained@1:step_size=0.5"),
        lambda: resolve.stored_weights(specs.parse("pretrained@1:step_size=0.5")),
    ],
)
def test_a_version_can_be_named_wherever_weights_are(build):
    found, expected = build(), learned.read(weights.VERSIONS[1], step_size=0.5)
    assert found.architecture == expected.architecture
    chex.assert_trees_all_equal(found.theta, expected.theta)


@pytest.mark.parametrize("version", [0, 99, 1.5, "", "newest"])
def test_an_unknown_version_is_refused(version):
    for build in (
        lambda: metaopt.pretrained(version=version),
        lambda: metaopt.load(f"pretrained@{version}"),
        lambda: resolve.optimizer(f"pretrained@{version}:step_size=2"),
    ):
        with pytest.raises(metaopt.MetaoptError, match=r"has no version .*; it has 1"):
            build()


def test_load_opens_a_run_that_has_the_name_and_a_spec_refuses_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(metaopt.MetaoptError, match="no weight file"):
        metaopt.load("./pretrained@1")
    (tmp_path / "pretrained@1").mkdir()
    own = learned.get("learnable_sgd")
    learned.save(f"pretrained@1/{weights.FILE_NAME}", own, own.init(jax.random.key(0)))
    assert learned.read("pretrained@1").architecture == own
    with pytest.raises(metaopt.MetaoptError, match="both an optimizer's name and a run's folder"):
        resolve.optimizer("pretrained@1")
