"""Gives a user's optimizer the treatment that a built-in one gets.

That is a schedule, a rate for the outer layers, decoupled weight decay that spares vectors, and a
search over its momentum.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from metaopt._util import trees
from metaopt._util.errors import MetaoptError, construct, lookup, unknown
from metaopt._util.trees import Tree
from metaopt.base import Optimizer, Scalar
from metaopt.baselines import from_torch, registry, roles, schedules, spaces, wrappers
from metaopt.baselines.scaled import ByRole, Scaled
from metaopt.baselines.spaces import Dimensions
from metaopt.benchmark import ranges
from metaopt.benchmark.search import RATE

_RATE_NAMES = RATE, "lr", "step_size"
_DECAY, _OUTER_RATE = "weight_decay", "outer_rate_factor"
_DECAY_MASKS = "mask", "weight_decay_mask"
_BETAS = "beta1", "beta2"
_USUAL_RATE = 0.005
_TOY_STEPS = 12


class Factory:
    """A function or a class that makes an optimizer, with the user's options for it.

    Whatever the factory calls its rate, the options and the search space call it `learning_rate`.
    """

    def __init__(self, label: str, function: Callable[..., Any], options: Mapping[str, Any]):
        self._label, self._function = label, function
        parameters = inspect.signature(function).parameters
        self._is_open = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self._defaults = {k: p.default for k, p in parameters.items() if p.kind != p.VAR_KEYWORD}
        self._bound = getattr(function, "keywords", {})  # a `functools.partial` has fixed these
        self._rate_name = rate_name(function, options)
        self._options = {RATE if k in _RATE_NAMES else k: x for k, x in options.items()}
        self.own = ranges.in_options(self._options)
        """The ranges that the user gave."""
        if self._rate_name and RATE not in self._options:
            self.own[RATE] = spaces.rates(self._first_rate())
        self._sample = self._options | ranges.lowest(self.own)
        self._outside: set[str] = set()
        self.example = self._make(self._split(self._sample)[0], self._sample.get(RATE), 1)
        """What the factory gives, with an optax transformation wrapped as a `base.Optimizer`."""
        if isinstance(self.example, Optimizer) and not self.example.averages_params:
            # An average of the weights would miss any change to the step that came from outside.
            self._outside = {_DECAY, _OUTER_RATE} - {*self._options, *self._bound}

    @property
    def _is_treated(self) -> bool:
        """Whether its rate is searched, or it has no rate and its whole step stands in for one."""
        is_rate_free = not (self._rate_name or self._bound.keys() & {*_RATE_NAMES})
        return RATE in self.own or (
            is_rate_free and bool(self._outside) and not self._has_own_schedule
        )

    @property
    def runs_as_it_is(self) -> bool:
        """Whether a SPEC means it untreated: it is learned, or a `base.Optimizer` with its rate."""
        if isinstance(self.example, _FromOptax) or self._is_on_host:
            return False
        default = self._defaults.get(str(self._rate_name), inspect.Parameter.empty)
        has_default = RATE not in self._options and default is not inspect.Parameter.empty
        return has_default or RATE not in self.own or not isinstance(self.example, Optimizer)

    def _first_rate(self) -> float:
        default = self._defaults.get(str(self._rate_name))
        return default if isinstance(default, float) and default > _USUAL_RATE else _USUAL_RATE

    def _takes(self, option: str) -> bool:
        return option in self._defaults or (self._is_open and option == _DECAY)

    def usual_space(self) -> Dimensions:
        """Returns what the full search adds to the user's ranges. A fixed rate gets nothing."""
        if not self._is_treated:
            return {}
        defaults = dict(self._defaults)
        if isinstance(defaults.get("betas"), tuple) and "betas" not in self._given:
            defaults |= dict(zip(_BETAS, defaults["betas"], strict=False))
        return {
            key: span
            for key, span in spaces.for_options(defaults).items()
            if key not in self._given and (key in self._outside or self._can_trace(key, defaults))
        }

    @property
    def _given(self) -> set[str]:
        return {*self._options, *self._bound}

    def _can_trace(self, key: str, defaults: Mapping[str, Any]) -> bool:
        """Says whether the factory has the option, and does not branch on its value in Python."""

        def make(value: Scalar) -> Optimizer:
            return self._make(
                self._split(self._sample)[0] | {key: value}, self._sample.get(RATE), 1
            )

        return key in defaults and (_traces(make) or not _traces(lambda _: self.example))

    def build(self, tuned: Mapping[str, Any], num_steps: Scalar) -> Optimizer:
        """Makes the optimizer for these values, which may be traced."""
        own, outside, scheduling, wrapping = self._split(self._options | dict(tuned))
        rate = tuned.get(RATE, self._options.get(RATE, 1.0))
        optimizer, decay_rate = self._make(own, rate, num_steps), rate
        if schedule := self._schedule(rate, scheduling):
            make: Callable[[Any], Optimizer] = functools.partial(Scaled, optimizer)
            if self._rate_name:
                make = functools.partial(self._make, own, num_steps=num_steps)
            optimizer = Scheduled(make(rate), schedule, make, self._takes_schedules)
            decay_rate = schedule
        elif self._has_own_schedule and outside:
            decay_rate = schedules.WarmupLinear(rate)
        if outside:
            optimizer = ByRole(optimizer, decay_rate, **outside)
        return registry.wrap(optimizer, wrapping)

    def _split(self, options: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Sorts options into those of the factory, of `ByRole`, of the schedule and of wrappers."""
        own, outside, scheduling, wrapping = parts = [{}, {}, {}, {}]  # type: ignore[var-annotated]
        for key, value in options.items():
            if key in self._outside or (key in (_DECAY, _OUTER_RATE) and not self._takes(key)):
                outside[key] = value
            elif key.partition(".")[0] == "schedule" and not self._takes(key):
                scheduling[key.removeprefix("schedule.")] = value
            elif key in registry.WRAPPER_OPTIONS and not self._takes(key):
                wrapping[key] = value
            elif key != RATE:
                own[key] = value
        if _DECAY in outside and _DECAY in self._defaults:
            own[_DECAY] = 0.0
        return parts

    @property
    def _has_own_schedule(self) -> bool:
        return self.example.needs_num_steps or bool({"num_steps", "schedule"} & {*self._defaults})

    def _schedule(self, rate: Scalar, scheduling: dict[str, Any]) -> schedules.Schedule | None:
        if "schedule" in scheduling:
            if (name := scheduling.pop("schedule")) is None:
                return None
            kind = lookup("schedule", name, schedules.REGISTRY)
            return construct(f"the schedule {name}", kind, scheduling | {RATE: rate})
        if scheduling:
            raise MetaoptError(f"schedule.{next(iter(scheduling))} needs schedule=NAME beside it.")
        if not self._is_treated or self._has_own_schedule:
            return None
        if _is_schedule_free(self.example):
            return schedules.Constant(rate, warmup_fraction=0.05)
        return schedules.WarmupLinear(rate)

    @functools.cached_property
    def _takes_schedules(self) -> bool:
        """Whether the factory's rate may be a function of the step, as in optax."""
        own = self._split(self._sample)[0]
        may = self._rate_name is not None and not self._is_on_host
        return may and _traces(lambda rate: self._make(own, lambda _: rate, 1))

    @property
    def _is_on_host(self) -> bool:
        return getattr(self.example, "on_host", False)

    def _make(self, own: Mapping[str, Any], rate: Any, num_steps: Scalar) -> Any:
        options = dict(own)
        if "betas" in self._defaults and (options.keys() - self._defaults.keys()) & {*_BETAS}:
            usual = zip(_BETAS, self._defaults["betas"], strict=True)
            options["betas"] = tuple(options.pop(key, default) for key, default in usual)
        if "num_steps" in self._defaults and "num_steps" not in self._given:
            options["num_steps"] = num_steps
        if unknowns := [k for k in options if k not in self._defaults and not self._is_open]:
            raise unknown(f"option of {self._label}:", unknowns[0], self._defaults)
        if from_torch.is_torch_class(self._function):
            return from_torch.from_torch(cast(type, self._function), rate, **options)
        options |= {self._rate_name: rate} if self._rate_name else {}
        for key, default in self._defaults.items():
            if default is inspect.Parameter.empty and key not in options:
                if key != _DECAY:
                    raise MetaoptError(f"{self._label} needs the option {key}.")
                options[key] = 0.0
        made = self._function(**options)
        if not isinstance(made, optax.GradientTransformation):
            return made
        masks = [key for key in _DECAY_MASKS if key in self._defaults.keys() - self._given]
        has_own_decay = _DECAY in own and _DECAY not in self._outside
        return _FromOptax(self._function, options, masks[:1] if has_own_decay else [], made)

    def host_code(self) -> str:
        """Hashes an optimizer that runs outside JAX, since no compiled program shows its code.

        The hash covers its options, its module's source, and its steps on a toy problem.
        """
        if not self._is_on_host:
            return ""
        source = steps = ""
        with contextlib.suppress(OSError, TypeError):  # a class from a notebook has no source
            source = inspect.getsource(inspect.getmodule(self._function) or self._function)
        with contextlib.suppress(MetaoptError):  # it may fit only the user's own model
            steps = trees.digest(jax.jit(lambda: _toy_run(self.example))())
        parts = self.example.name, self._options, source, steps
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def rate_name(function: Callable[..., Any], options: Mapping[str, Any]) -> str | None:
    """Returns the factory's own name for its learning rate, if it has one that is still open."""
    known = [*inspect.signature(function).parameters, *options]
    name = next((key for key in known if key in _RATE_NAMES), None)
    is_bound = name in getattr(function, "keywords", {}) and not options.keys() & _RATE_NAMES
    return None if is_bound else name


@dataclasses.dataclass
class Scheduled(wrappers.Wrapper):
    """Makes a factory's rate follow a schedule. Its `optimizer` is the one at the peak rate."""

    schedule: schedules.Schedule
    """The rate at each step."""
    make: Callable[[Any], Optimizer]
    """The factory, as a function of the rate alone."""
    takes_schedules: bool
    """Whether `make` takes a function of the step. If not, it is called with each step's rate."""

    def _adjust(self) -> None:
        self.needs_num_steps |= schedules.needs_num_steps(self.schedule)

    @property
    def name(self) -> str:
        return f"Scheduled_({self.optimizer.name})_({self.schedule.name})"

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        rate: Any = schedules.bind(self.schedule, num_steps)

        def inner(count: jax.Array | None) -> optax.GradientTransformationExtraArgs:
            if self.takes_schedules:
                optimizer = self.make(rate)
            else:
                optimizer = self.optimizer if count is None else self.make(rate(count))
            return optimizer.as_optax(num_steps, self.layout, self.facts)

        def update(grad: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Any]:
            inner_state, count = state
            steps, inner_state = inner(count).update(grad, inner_state, params, **extra)
            return steps, (inner_state, count + 1)

        return optax.GradientTransformationExtraArgs(
            lambda params: (inner(None).init(params), jnp.int32(0)), update
        )


class _FromOptax(Optimizer):
    """The transformation of an optax factory. Its own weight decay spares vectors, if it can."""

    def __init__(
        self,
        function: Callable[..., optax.GradientTransformation],
        options: dict[str, Any],
        masks: list[str],
        made: optax.GradientTransformation,
    ) -> None:
        self._function, self._options, self._masks = function, options, masks
        with contextlib.suppress(Exception):  # it may fit only the user's own model
            self.averages_params = bool(_schedule_free(jax.eval_shape(made.init, _toy_weights())))

    @property
    def name(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({','.join(map(text, value))})"
            if isinstance(value, jax.core.Tracer):
                return "traced"
            if callable(value):
                return getattr(getattr(value, "func", value), "__name__", type(value).__name__)
            return str(value)

        options = (f"{key}{text(value)}" for key, value in self._options.items())
        return "_".join([text(self._function), *options])

    def rule(self, num_steps: Scalar | None) -> optax.GradientTransformation:
        masks = dict.fromkeys(self._masks, roles.decayed(self.layout))
        return self._function(**self._options, **masks)

    def eval_params(self, rule_state: optax.OptState, params: Tree) -> Tree:
        states = _schedule_free(rule_state)
        return optax.contrib.schedule_free_eval_params(states[0], params) if states else params


def _schedule_free(state: optax.OptState) -> list[optax.contrib.ScheduleFreeState]:
    def is_one(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    return list(filter(is_one, jax.tree.leaves(state, is_leaf=is_one)))


def _is_schedule_free(optimizer: Optimizer) -> bool:
    """Says whether averaging takes the place of a falling rate, as it does not under `EMA`."""
    return optimizer.averages_params and not isinstance(optimizer, wrappers.EMA)


def _toy_weights() -> Tree:
    return {"w": np.cos(np.arange(12, dtype="float32") ** 2).reshape(4, 3), "b": jnp.ones(3)}


def _toy_run(optimizer: Optimizer) -> Tree:
    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        def gradient(params: Tree) -> Tree:
            return optax.tree.add(params, optax.tree.random_like(key, params))

        loss = jnp.float32(1)
        return optimizer.update(
            state, gradient(state.params), loss, key=key, grad_fn=gradient
        ), None

    first = optimizer.init(_toy_weights(), num_steps=_TOY_STEPS)
    return jax.lax.scan(step, first, jax.random.split(jax.random.key(0), _TOY_STEPS))[0].params


def _traces(make: Callable[[Scalar], Optimizer]) -> bool:
    """Says whether the optimizer that `make` builds from a traced number can run on a toy model."""
    try:
        jax.eval_shape(lambda value: _toy_run(make(value)), np.float32(0.5))
    except Exception:  # this is anyone's code
        return False
    return True
