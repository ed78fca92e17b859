"""What the reports take from a bundle's manifest, if it has one of stg's."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from stg.bundle.folder import GENERATOR
from stg.errors import InputError
from stg.inputs.checked import Count, SchemaVersion
from stg.inputs.documents import read_text


class _Group(Struct):
    purposes: list[str]


class _Import(Struct):
    steps: Count = 1
    measured: bool = True


class _Origin(Struct):
    generator: Any = None


class Outline(Struct):
    schema_version: SchemaVersion = 1
    job: dict[str, Any] | None = None
    imported: _Import | None = field(default=None, name="import")
    groups: dict[int, _Group] = {}
    idle_ranks: list[int] = []
    decode_steps: Annotated[int, Meta(ge=0)] = 0
    sampled_steps: list[int] = []


def read_outline(folder: Path) -> Outline:
    path, text, generator = folder / "manifest.json", "", None
    with suppress(InputError, msgspec.DecodeError, RecursionError):
        generator = msgspec.json.decode(text := read_text(path), type=_Origin).generator
    try:
        return msgspec.json.decode(text, type=Outline) if generator == GENERATOR else Outline()
    except msgspec.DecodeError as cause:
        raise InputError(f"{path} is damaged, or from a newer stg: {cause}. Without it the report has less.") from None
