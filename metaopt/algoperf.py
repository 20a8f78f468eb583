"""Makes any optimizer a JAX submission to the AlgoPerf benchmark, version 0.6."""

import functools
import glob
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from metaopt._config import specs
from metaopt._rules.facts import UNKNOWN, Facts
from metaopt._util import errors, trees
from metaopt._util.errors import MetaoptError
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, OptState
from metaopt.baselines import registry, wrappers
from metaopt.layout import Layout
from metaopt.learned import resolve

__all__ = ["Submission", "submission"]

Workload = Any  # algoperf.spec.Workload, which is installed only where a submission runs
Hyperparameters = Any  # a named tuple, or None under the self-tuning ruleset
Arrays = dict[str, jax.Array]

# These are the batch sizes at which the workloads' step hints were set.
_BATCH_SIZES = {
    "cifar": 1024,
    "criteo1tb": 262_144,
    "fastmri": 32,
    "finewebedu_lm": 64,
    "imagenet_resnet": 1024,
    "imagenet_resnet_gelu": 512,
    "imagenet_resnet_silu": 512,
    "imagenet_vit": 1024,
    "librispeech_conformer": 256,
    "librispeech_deepspeech": 256,
    "mnist": 64,
    "ogbg": 512,
    "wmt": 128,
}
_STEPS_PER_LOG = 100
_STEPS_PER_REFRESH = 4
# This key holds the parameters, so that the pattern `~/Dense_0` cannot match `Block_1/Dense_0`.
_ROOT = "~"


class Submission(NamedTuple):
    """The five functions that AlgoPerf looks for in a submission's module.

    Args:
        get_batch_size: The global batch size, for a workload's name.
        init_optimizer_state: The optimizer's first state.
        update_params: One training step.
        prepare_for_eval: The weights to evaluate, which an optimizer may have averaged.
        data_selection: The next batch.

    Examples:
        >>> from metaopt.algoperf import Submission
        >>> Submission._fields[:3]
        ('get_batch_size', 'init_optimizer_state', 'update_params')
    """

    get_batch_size: Callable[[str], int]
    init_optimizer_state: Callable[..., tuple[Arrays, Any]]
    update_params: Callable[..., tuple[Any, Tree, Tree]]
    prepare_for_eval: Callable[..., tuple[Any, Tree, Tree]]
    data_selection: Callable[..., Tree]


def submission(
    optimizer: str | Optimizer | Callable[[Hyperparameters], str | Optimizer],
    *,
    batch_sizes: Mapping[str, int] | None = None,
    step_hint_factor: float = 1.0,
    label_smoothing: float = 0.0,
    dropout_rate: float | None = None,
) -> Submission:
    """Makes an AlgoPerf submission that trains with `optimizer`, data-parallel over all devices.

    A trial's `label_smoothing`, `dropout_rate` and `grad_clip` go to the training step. Its other
    hyperparameters become options of the SPEC, and `one_minus_NAME` sets `NAME`. The optimizer is
    told how many epochs the run has, and that the model starts untrained.

    Args:
        optimizer: A SPEC, a `base.Optimizer`, or a function from a trial's hyperparameters to
            either.
        batch_sizes: Global batch sizes by workload, in place of the reference submissions'.
        step_hint_factor: The optimizer's `num_steps`, as a multiple of the workload's step hint.
        label_smoothing: The value for trials that do not set it.
        dropout_rate: The value for trials that do not set it. None is the workload's own.

    Examples:
        >>> from metaopt.algoperf import submission
        >>> functions = submission("pretrained", batch_sizes={"mnist": 128})
        >>> globals().update(functions._asdict())
        >>> get_batch_size("mnist"), get_batch_size("ogbg")
        (128, 512)

    References:
        Dahl et al., Benchmarking Neural Network Training Algorithms, 2023. arXiv:2306.07179.
    """
    errors.check_positive("step_hint_factor", step_hint_factor)
    sizes = _BATCH_SIZES | dict(batch_sizes or {})
    for name, size in sizes.items():
        errors.check_count(f"The batch size of {name}", size)
    batch_size = UNKNOWN  # the harness asks for it by name, and a workload does not know its name

    def get_batch_size(workload_name: str) -> int:
        nonlocal batch_size
        # On this ValueError, the harness asks again with the name of a variant's base workload.
        batch_size = errors.lookup("workload", workload_name, sizes)
        return int(batch_size)

    def init_optimizer_state(
        workload: Workload,
        model_params: Tree,
        model_state: Tree,
        hyperparameters: Hyperparameters,
        rng: jax.Array,
    ) -> tuple[Arrays, "_Trainer"]:
        trial = {} if hyperparameters is None else hyperparameters._asdict()
        smoothing = trial.pop("label_smoothing", label_smoothing)
        dropout = trial.pop("dropout_rate", dropout_rate)
        limit = trial.pop("grad_clip", None)
        num_steps = max(round(step_hint_factor * workload.step_hint), 1)
        if callable(optimizer):
            chosen = _build(optimizer(hyperparameters), {}, num_steps)
        else:
            chosen = _build(optimizer, trial, num_steps)
        if limit is not None:
            chosen = wrappers.ClipByGlobalNorm(chosen, limit)
        epochs = num_steps * batch_size / workload.num_train_examples
        chosen = chosen.with_defaults(facts=lambda _: Facts(epochs=epochs, fine_tuning=0.0))
        trainer = _Trainer(workload, chosen, num_steps, model_params, smoothing, dropout)
        # The harness checkpoints the first of a pair, and keeps the second.
        return trainer.init(model_params), trainer

    return Submission(
        get_batch_size, init_optimizer_state, _update_params, _prepare_for_eval, _data_selection
    )


def _build(source: str | Optimizer, trial: dict[str, Any], num_steps: int) -> Optimizer:
    """Builds the optimizer, with a trial's hyperparameters as options."""
    if not trial:
        return resolve.optimizer(source).build()
    if not isinstance(source, str):
        raise MetaoptError(
            f"Only a SPEC can take the hyperparameters {', '.join(trial)}. Pass a SPEC, or a "
            "function from the hyperparameters to the optimizer."
        )
    target, options = specs.parse(source)
    for name, value in trial.items():
        option = name.removeprefix("one_minus_")
        if option in options:
            raise MetaoptError(f"The SPEC {source!r} and the hyperparameters set {option} twice.")
        options[option] = value if option == name else 1 - value
    if "learning_rate" in trial:
        others = {key: value for key, value in options.items() if key != "learning_rate"}
        if baseline := resolve.optimizer(specs.write(target, others)).name:
            return registry.scheduled(baseline, num_steps, **options)  # as in a benchmark
    return resolve.optimizer(specs.write(target, options)).build()


def _layout(workload: Workload, params: Tree) -> Layout:
    # The harness lowers the letter case of the names in its tree of types.
    types = {
        path.lower(): kind for path, kind in trees.by_path(workload.model_params_types).items()
    }
    embeddings, heads, vectors, axes = [], [], [], {}
    for path, leaf in trees.by_path(params).items():
        pattern, kind = glob.escape(f"{_ROOT}/{path}"), types[path.lower()].name
        if leaf.ndim < 2:
            continue
        if kind.endswith(("BIAS", "SCALE")):
            vectors.append(pattern)
        elif kind == "EMBEDDING":
            embeddings.append(pattern)
        elif workload.is_output_params(path.split("/")[0]):
            heads.append(pattern)
        elif kind == "CONV_WEIGHT":
            axes[pattern] = "io".rjust(leaf.ndim, "w")
        elif kind == "ATTENTION_OUT":
            axes[pattern] = "o".rjust(leaf.ndim, "i")
        elif kind.startswith("ATTENTION"):
            axes[pattern] = "i".ljust(leaf.ndim, "o")
    return Layout(
        outputs_first=False, embeddings=embeddings, heads=heads, vectors=vectors, axes=axes
    )


class _Trainer:
    """The compiled functions of one trial. Its state is arrays by path, which Flax can checkpoint.

    The harness goes on with whatever weights it was given to evaluate. So an optimizer that
    averages keeps the trained weights in its state, and does not read the harness's. Its batch
    statistics come from a forward pass at the averaged weights, every few steps.
    """

    def __init__(
        self,
        workload: Workload,
        optimizer: Optimizer,
        num_steps: int,
        params: Tree,
        label_smoothing: float,
        dropout_rate: float | None,
    ) -> None:
        errors.check_fraction("label_smoothing", label_smoothing)
        if dropout_rate is not None:
            errors.check_decay("dropout_rate", dropout_rate)
        self.workload, self.optimizer, self.label_smoothing = workload, optimizer, label_smoothing
        self.dropout = {} if dropout_rate is None else {"dropout_rate": dropout_rate}
        self.layout = _layout(workload, params)

        def init(params: Tree) -> OptState:
            own = jax.tree.map(jnp.copy, {_ROOT: params})
            return optimizer.init(own, num_steps=num_steps, layout=self.layout)

        self.template = self._stored(jax.eval_shape(init, params))
        mesh = Mesh(jax.devices(), ("batch",))
        whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["batch"]))
        self.replicated = whole
        jit = functools.partial(jax.jit, out_shardings=whole)
        self.init = jit(lambda params: self._pack(init(params)))
        self.step = jit(
            self._step, in_shardings=(whole, whole, whole, split, whole), donate_argnums=(0, 1)
        )
        self.average = jit(lambda arrays: optimizer.get_eval_params(self._unpack(arrays))[_ROOT])

    def _stored(self, state: OptState) -> OptState:
        return state if self.optimizer.averages_params else state._replace(params=None)

    def _pack(self, state: OptState) -> Arrays:
        return trees.by_path(trees.unwrap_keys(self._stored(state)))

    def _unpack(self, arrays: Arrays) -> OptState:
        return trees.wrap_keys(trees.from_paths(self.template, arrays), self.template)

    def _step(
        self, arrays: Arrays, params: Tree, model_state: Tree, batch: Tree, rng: jax.Array
    ) -> tuple[Arrays, Tree, Tree, jax.Array]:
        from algoperf.spec import ForwardPassMode

        def mean_loss(rooted: Tree) -> tuple[jax.Array, Tree]:
            logits, new_model_state = self.workload.model_fn(
                rooted[_ROOT],
                batch,
                model_state,
                ForwardPassMode.TRAIN,
                rng,
                update_batch_norm=True,
                **self.dropout,
            )
            losses = self.workload.loss_fn(
                label_batch=batch["targets"],
                logits_batch=logits,
                mask_batch=batch.get("weights"),
                label_smoothing=self.label_smoothing,
            )
            return losses["summed"] / losses["n_valid_examples"], new_model_state

        state = self._unpack(arrays)
        if params is not None:
            state = state._replace(params={_ROOT: params})
        gradient = jax.value_and_grad(mean_loss, has_aux=True)
        (loss, new_model_state), grad = gradient(state.params)
        state = self.optimizer.update(
            state,
            grad,
            loss=loss,
            key=jax.random.fold_in(rng, 1),
            grad_fn=lambda point: gradient(point)[1],
        )
        if self.optimizer.averages_params and jax.tree.leaves(model_state):
            new_model_state = jax.lax.cond(
                state.iteration % _STEPS_PER_REFRESH == 0,
                lambda: mean_loss(self.optimizer.get_eval_params(state))[1],
                lambda: trees.cast_like(model_state, new_model_state),
            )
        return self._pack(state), state.params[_ROOT], new_model_state, loss


def _update_params(
    workload: Workload,
    current_param_container: Tree,
    current_params_types: Tree,
    model_state: Tree,
    hyperparameters: Hyperparameters,
    batch: Tree,
    loss_type: object,
    optimizer_state: tuple[Arrays, _Trainer],
    eval_results: object,
    global_step: int,
    rng: jax.Array,
    train_state: object = None,
) -> tuple[tuple[Arrays, _Trainer], Tree, Tree]:
    arrays, trainer = optimizer_state
    params = None if trainer.optimizer.averages_params else current_param_container
    # A workload may start them on one device, and the second step would then compile again.
    params, model_state = jax.device_put((params, model_state), trainer.replicated)
    arrays, params, model_state, loss = trainer.step(arrays, params, model_state, batch, rng)
    if global_step % _STEPS_PER_LOG == 0 and workload.metrics_logger is not None:
        workload.metrics_logger.append_scalar_metrics({"loss": loss.item()}, global_step)
    return (arrays, trainer), params, model_state


def _prepare_for_eval(
    workload: Workload,
    current_param_container: Tree,
    current_params_types: Tree,
    model_state: Tree,
    hyperparameters: Hyperparameters,
    loss_type: object,
    optimizer_state: tuple[Arrays, _Trainer],
    eval_results: object,
    global_step: int,
    rng: jax.Array,
) -> tuple[tuple[Arrays, _Trainer], Tree, Tree]:
    arrays, trainer = optimizer_state
    averages = trainer.optimizer.averages_params
    params = trainer.average(arrays) if averages else current_param_container
    return optimizer_state, params, model_state


def _data_selection(
    workload: Workload,
    input_queue: Iterator[Tree],
    optimizer_state: tuple[Arrays, _Trainer],
    current_param_container: Tree,
    model_state: Tree,
    hyperparameters: Hyperparameters,
    global_step: int,
    rng: jax.Array,
) -> Tree:
    return next(input_queue)
