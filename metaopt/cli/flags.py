"""Makes a flag of each key of a settings class, so that files and flags cannot drift apart."""

import dataclasses
import typing
from typing import Annotated, Any

import tyro

from metaopt._config.settings import Settings

_OPTIONAL_POSITIONAL: Any = Annotated[str | None, tyro.conf.Positional]


@dataclasses.dataclass
class Hosts:
    """Several hosts. Under SLURM, Open MPI or a TPU pod these are detected."""

    coordinator: str | None = None
    """host:port of process 0."""
    processes: int | None = None
    """The number of processes."""
    process_id: int | None = None
    """This one's number, from 0."""


def parse(
    command: str, settings: type[Settings], arguments: list[str]
) -> tuple[str | None, str, Hosts, dict[str, Any]]:
    """The settings file, the output folder, the hosts, and the given settings as text."""
    fields: list[Any] = [
        (
            "file",
            _flag(_OPTIONAL_POSITIONAL, "FILE.toml", "Flags override it.", ""),
            None,
        ),
        ("out", _flag(str, "DIR", "The output folder.", f"runs/{command}"), f"runs/{command}"),
    ]
    for name, field in settings.model_fields.items():
        is_list = typing.get_origin(field.annotation) is tuple
        default = " ".join(map(str, field.default)) if is_list else field.default
        choices = (
            typing.get_args(field.annotation)
            if typing.get_origin(field.annotation) is typing.Literal
            else ()
        )
        metavar = "|".join(choices) or ("X [X ...]" if is_list else "X")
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
    parsed = vars(
        tyro.cli(flags, args=joined, prog=f"metaopt {command}", description=settings.__doc__)
    )
    given = {name: parsed[name] for name in settings.model_fields if parsed[name] is not None}
    return parsed["file"], parsed["out"], parsed["hosts"], given


def _flag(kind: Any, metavar: str, text: str, default: Any) -> Any:
    hint = "" if default in (None, "") else f"(default: {default})"
    return Annotated[kind, tyro.conf.arg(metavar=metavar, help=text, help_behavior_hint=hint)]
