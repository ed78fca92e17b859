"""The job's options as flags, for every command that takes a job."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import NODEFAULT
from msgspec import inspect as types

from stg.errors import InputError
from stg.synth.job import Job


def takes_job(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command(job, ...)` a flag for each option. It gets those that were set, as API keywords.

    Values stay text here, so that a flag is read and refused exactly as the same key in a file is.
    """
    job_flags = _job_flags()
    own = list(inspect.signature(command).parameters.values())[1:]

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        job = {flag.name: arguments.pop(flag.name) for flag in job_flags}
        job["set"] = _assignments(job["set"] or [])
        command({key: value for key, value in job.items() if value not in (None, {})}, **arguments)

    parameters = [*job_flags, *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own)]
    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def _assignments(texts: list[str]) -> dict[str, str]:
    assignments = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (equals and name.strip() and value.strip()):
            raise InputError(f"--set takes NAME=VALUE, such as layers=4, not {text!r}")
        assignments[name.strip()] = value
    return assignments


def _flag(name: str, kind: object, option: object) -> inspect.Parameter:
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _job_flags() -> list[inspect.Parameter]:
    struct = types.type_info(Job)
    assert isinstance(struct, types.StructType)
    flags = []
    for field in struct.fields:
        described = field.type
        if not isinstance(described, types.Metadata) or not described.extra_json_schema:
            continue
        text = described.extra_json_schema["description"]
        if field.default not in (None, NODEFAULT):
            text += f"  [default: {field.default}]"
        kind = described.type.types[0] if isinstance(described.type, types.UnionType) else described.type
        name = field.name.replace("_", "-")
        if isinstance(kind, types.BoolType):
            flags.append(_flag(field.name, bool | None, typer.Option(f"--{name}/--no-{name}", help=text)))
        elif isinstance(kind, types.DictType):
            flags.append(
                _flag(field.name, list[str] | None, typer.Option(f"--{name}", metavar="NAME=VALUE", help=text))
            )
        else:
            metavar = "NAME" if isinstance(kind, types.StrType) else "N"
            if isinstance(kind, types.LiteralType):
                metavar = "|".join(map(str, kind.values))
            flags.append(_flag(field.name, str | None, typer.Option(f"--{name}", metavar=metavar, help=text)))
    config_help = "A YAML file of these options, or a bundle's manifest.json. Flags beat it."
    return [*flags, _flag("config", Path | None, typer.Option("--config", metavar="FILE", help=config_help))]
