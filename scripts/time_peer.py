"""Times google/learned_optimization for `performance.py`. Prints one line of JSON.

    python time_peer.py CHECKOUT pes mlp|adafac_mlp HIDDEN           16 pairs, window 50
    python time_peer.py CHECKOUT update mlp|adafac_mlp|velo HIDDEN   four 1024x1024 matrices
    python time_peer.py CHECKOUT sweep    Adam, 8 rates x 3 seeds x 1,000 steps

The task is a 64-32-10 ReLU MLP with batch 128. Needs this project's `peer` extra.
TensorFlow, which the peer uses only for input and logs, is replaced by batches in memory.
"""

import itertools
import json
import sys
import time
from typing import Any
from unittest.mock import MagicMock

import flax.training.checkpoints  # noqa: F401  (must look for TensorFlow before it is replaced)
import gin  # noqa: F401
import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, sys.argv[1])
for module in ("tensorflow", "tensorflow.compat", "tensorflow.compat.v2", "tensorflow_datasets"):
    sys.modules[module] = MagicMock()

from learned_optimization import eval_training
from learned_optimization.learned_optimizers import adafac_mlp_lopt, mlp_lopt
from learned_optimization.optimizers import optax_opts
from learned_optimization.outer_trainers import (
    gradient_learner,
    lopt_truncated_step,
    truncated_pes,
    truncation_schedule,
)
from learned_optimization.research.general_lopt import hyper_v2
from learned_optimization.tasks import base, datasets
from learned_optimization.tasks.fixed import image_mlp

PAIRS, WINDOW = 16, 50
KEY = jax.random.PRNGKey(0)
rng = np.random.default_rng(0)


def task() -> Any:
    batches = [
        {
            "image": rng.random((128, 8, 8, 1), np.float32),
            "label": rng.integers(0, 10, 128, np.int32),
        }
        for _ in range(400)
    ]
    shapes = jax.tree.map(lambda a: jax.core.ShapedArray(a.shape, a.dtype), batches[0])
    splits = (itertools.cycle(batches) for _ in range(4))
    return image_mlp._MLPImageTask(
        datasets.base.Datasets(*splits, {"num_classes": 10}, shapes), [32]
    )


def learned(name: str, hidden: str) -> Any:
    if name == "velo":
        return hyper_v2.HyperV2(512, int(hidden), param_inits=256, use_bugged_loss_features=False)
    return {"mlp": mlp_lopt.MLPLOpt, "adafac_mlp": adafac_mlp_lopt.AdafacMLPLOpt}[name](
        hidden_size=int(hidden)
    )


def pes(name: str, hidden: str) -> dict[str, float]:
    lopt, family = learned(name, hidden), base.single_task_to_family(task())
    lengths = truncation_schedule.LogUniformLengthSchedule(100, 2000)
    step = lopt_truncated_step.VectorizedLOptTruncatedStep(
        family, lopt, lengths, PAIRS, random_initial_iteration_offset=2000
    )
    estimator = truncated_pes.TruncatedPES(step, trunc_length=WINDOW)
    learner = gradient_learner.SingleMachineGradientLearner(
        lopt, [estimator], optax_opts.Adam(3e-4)
    )
    marks = [time.perf_counter()]
    state = learner.init(KEY)
    for i in range(12):
        state, loss, _ = learner.update(state, jax.random.fold_in(KEY, i), with_metrics=False)
        jax.block_until_ready((state, loss))
        marks.append(time.perf_counter())
    seconds = np.diff(marks)
    return {
        "first_step_s": seconds[0],
        "inner_steps_per_s": 2 * PAIRS * WINDOW / np.median(seconds[3:]),
    }


def update(name: str, hidden: str) -> dict[str, float]:
    lopt = learned(name, hidden)
    opt = lopt.opt_fn(jax.jit(lopt.init)(KEY))
    grads = {f"w{i}": jnp.asarray(rng.normal(size=(1024, 1024)), jnp.float32) for i in range(4)}
    step = jax.jit(lambda s, g: opt.update(s, g, loss=1.0, key=KEY), donate_argnums=0)
    state = step(jax.tree.map(jnp.array, opt.init(grads, num_steps=100, key=KEY)), grads)
    compiled: Any = step.lower(state, grads).compile()
    marks = [time.perf_counter()]
    for _ in range(7):
        state = jax.block_until_ready(compiled(state, grads))
        marks.append(time.perf_counter())
    scratch = compiled.memory_analysis().temp_size_in_bytes / 2**22
    return {"update_ms": 1e3 * np.median(np.diff(marks)), "scratch_bytes_per_parameter": scratch}


def sweep() -> dict[str, float]:
    mlp, start = task(), time.perf_counter()
    for rate in np.logspace(-4, -1, 8):
        opt = optax_opts.Adam(float(rate))
        for seed in range(3):
            eval_training.single_task_training_curves(
                mlp,
                opt,
                1000,
                jax.random.PRNGKey(seed),
                eval_every=100,
                eval_batches=5,
                last_eval_batches=5,
            )
    return {"sweep_s": time.perf_counter() - start}


modes: dict[str, Any] = {"pes": pes, "update": update, "sweep": sweep}
print(json.dumps(modes[sys.argv[2]](*sys.argv[3:])))
