"""Writes a tuned optimizer as Python to paste. It opens no file that the results name."""

import keyword
from collections.abc import Mapping
from typing import Any

from metaopt._config import specs
from metaopt.baselines import registry, schedules
from metaopt.benchmark.records import Cell, TaskRecord
from metaopt.benchmark.report import tables
from metaopt.benchmark.report.markup import printable
from metaopt.benchmark.results import Results


def for_task(results: Results, task: TaskRecord) -> list[str]:
    """Writes a snippet for each tuned optimizer, best first."""
    return [
        f"# {printable(f'{cell.optimizer} on {task.name}')}\n{snippet(results, cell, task)}"
        for pooled in tables.best_first(results, task)
        for cell in results.members(pooled.optimizer, task.name)
        if cell.outcome and cell.outcome.tuned
    ]


def snippet(results: Results, cell: Cell, task: TaskRecord) -> str:
    """Writes code that defines `opt`, and `tx` for an optax loop. It needs `import metaopt`."""
    run = f"num_steps={task.steps}"
    if task.layout is not None:
        run += f", layout={_call('metaopt.Layout', None, task.layout)}"
    return f"opt = {_optimizer(cell, task, results.record.spec_of(cell))}\ntx = opt.as_optax({run})"


def _optimizer(cell: Cell, task: TaskRecord, spec: str | None) -> str:
    assert cell.outcome is not None
    tuned = cell.outcome.tuned
    if spec:
        target, given = specs.parse(spec)
        options = {key: value for key, value in (given | tuned).items() if key != "label"}
        if (name := target.lower()) in registry.all_names():
            if "learning_rate" in tuned:
                options = registry.with_usual_schedule(name, task.steps, **options)
            return _call("metaopt.baselines.get", name, _schedule_as_options(options))
        is_plain = tuned.keys() <= given.keys() and not registry.split_wrapper_options(options)[1]
        # The task told these its facts.
        is_plain &= not cell.name.startswith(("Whitened", "ClosedLoop"))
        if is_plain and target.endswith(".safetensors") and "architecture" not in options:
            return _call("metaopt.load", target, options)
    member = {"member": cell.member} if cell.member else {}
    call = _call("results.optimizer", cell.optimizer, {"task": task.name} | member)
    values = ", ".join(f"{key}={value!r}" for key, value in tuned.items())
    return f"{call}  # {printable(values)}"


def _schedule_as_options(options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(rate := options.get("learning_rate"), schedules.Schedule):
        return options
    name = next(name for name, kind in schedules.REGISTRY.items() if kind is type(rate))
    usual = vars(type(rate)(vars(rate)["learning_rate"]))  # type: ignore[call-arg]
    own = {f"schedule.{key}": value for key, value in vars(rate).items() if value != usual[key]}
    others = {key: value for key, value in options.items() if key != "learning_rate"}
    return {"learning_rate": usual["learning_rate"], "schedule": name} | own | others


def _call(function: str, first: str | None, options: Mapping[str, Any]) -> str:
    arguments = [] if first is None else [repr(first)]
    plain = [key for key in options if key.isidentifier() and not keyword.iskeyword(key)]
    arguments += [f"{key}={options[key]!r}" for key in plain]
    if dotted := {key: value for key, value in options.items() if key not in plain}:
        arguments.append(f"**{dotted!r}")
    return f"{function}({', '.join(arguments)})"
