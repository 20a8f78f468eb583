"""Makes a flag of each key of a settings class, so that files and flags cannot drift apart."""

import dataclasses
import typing
from typing import Annotated, Any

import tyro

from metaopt._config.settings import Settings

_OPTIONAL_POSITIONAL: Any = Annotated[str | None, tyro.conf.Positional]
# What `--help` calls a flag's value, where the last word of the flag would not do.
_VALUE_NAMES = {
    key: value
    for value, keys in {
        "SPEC": "optimizer optimizers references tasks validate_tasks estimator outer_optimizer",
        "WEIGHTS": "init_from",
        "DIR": "reuse",
        "PART": "frozen",
        "STEPS": "window min_horizon max_horizon horizons validate_every checkpoint_every "
        "steps_per_dispatch",
        "COUNT": "pairs seeds tuning_seeds trials devices keep_checkpoints eval_batches",
        "FACTOR": "max_budget widths",
    }.items()
    for key in keys.split()
}


@dataclasses.dataclass
class Hosts:
    """Several hosts. Under SLURM, Open MPI or a TPU pod these are detected."""

    coordinator: Annotated[
        str | None, tyro.conf.arg(metavar="HOST:PORT", help_behavior_hint="")
    ] = None
    """Where process 0 listens."""
    processes: Annotated[int | None, tyro.conf.arg(metavar="COUNT", help_behavior_hint="")] = None
    """The number of processes."""
    process_id: Annotated[int | None, tyro.conf.arg(metavar="INDEX", help_behavior_hint="")] = None
    """This one's number, from 0."""


def parse(
    command: str, settings: type[Settings], arguments: list[str]
) -> tuple[str | None, str, Hosts, dict[str, Any]]:
    """Returns the settings file, the output folder, the hosts, and the given settings as text."""
    fields: list[Any] = [
        (
            "file",
            _flag(
                _OPTIONAL_POSITIONAL,
                "[FILE.toml]",
                "A file of these settings. Flags override it.",
                "",
            ),
            None,
        ),
        ("out", _flag(str, "DIR", "The output folder.", f"runs/{command}"), f"runs/{command}"),
    ]
    for name, field in settings.model_fields.items():
        bare = _bare(field.annotation)
        is_list = typing.get_origin(bare) is tuple
        default = " ".join(map(str, field.default or ())) if is_list else field.default
        choices = typing.get_args(bare) if typing.get_origin(bare) is typing.Literal else ()
        metavar = "|".join(choices) or _VALUE_NAMES.get(name, name.split("_")[-1].upper())
        metavar = "true|false" if bare is bool else metavar
        metavar += f" [{metavar} ...]" if is_list else ""
        kind = (list[str] if is_list else str) | None
        fields.append((name, _flag(kind, metavar, field.description or "", default), None))
    hosts = dataclasses.field(default_factory=Hosts)
    fields.append(("hosts", tyro.conf.OmitArgPrefixes[Hosts], hosts))
    flags = dataclasses.make_dataclass("Flags", fields)
    # tyro would take `-accuracy` for a flag.
    joined: list[str] = []
    for argument in arguments:
        if joined[-1:] == ["--metric"]:
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    summary = (settings.__doc__ or "").partition("\n\n")[0]
    parsed = vars(tyro.cli(flags, args=joined, prog=f"metaopt {command}", description=summary))
    given = {name: parsed[name] for name in settings.model_fields if parsed[name] is not None}
    return parsed["file"], parsed["out"], parsed["hosts"], given


def _bare(annotation: Any) -> Any:
    """Strips `Annotated` and `| None` from a type."""
    parts = typing.get_args(annotation)
    is_wrapped = typing.get_origin(annotation) is Annotated or parts[1:] == (type(None),)
    return _bare(parts[0]) if is_wrapped else annotation


def _flag(kind: Any, metavar: str, text: str, default: Any) -> Any:
    hint = "" if default in (None, "") else f"(default: {default})"
    return Annotated[kind, tyro.conf.arg(metavar=metavar, help=text, help_behavior_hint=hint)]
