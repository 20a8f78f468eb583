"""Four CPU devices, strict ranks, quick compiles and no network, here and in child processes."""

import os
import tempfile

_scratch = tempfile.TemporaryDirectory(prefix="metaopt-tests-")
# Workers inherit the first process's folder, so that they share its compiled programs.
os.environ.setdefault("METAOPT_TEST_CACHE", _scratch.name)
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.update(
    JAX_NUM_CPU_DEVICES="4",
    JAX_NUMPY_RANK_PROMOTION="raise",
    JAX_COMPILATION_CACHE_DIR=os.environ["METAOPT_TEST_CACHE"],
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.3",
    OMP_NUM_THREADS="1",  # two workers share two cores
    METAOPT_OFFLINE="1",
    HF_HUB_OFFLINE="1",
)

import hypothesis  # noqa: E402

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("quick")
