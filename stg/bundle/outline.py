"""What the reports take from a bundle's manifest, if it has one of stg's."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from stg.bundle.folder import is_bundle
from stg.errors import InputError
from stg.inputs.checked import Count, SchemaVersion
from stg.inputs.documents import read_text


class _Group(Struct):
    purposes: list[str]


class _Import(Struct):
    steps: Count = 1
    measured: bool = True


class Outline(Struct):
    schema_version: SchemaVersion = 1
    job: dict[str, Any] | None = None
    imported: _Import | None = field(default=None, name="import")
    groups: dict[int, _Group] = {}
    tiers: list[str] = []
    idle_ranks: list[int] = []
    decode_steps: Annotated[int, Meta(ge=0)] = 0
    sampled_steps: list[int] = []


def read_outline(folder: Path) -> Outline:
    path = folder / "manifest.json"
    try:
        return msgspec.json.decode(read_text(path), type=Outline) if is_bundle(folder) else Outline()
    except msgspec.DecodeError as cause:
        raise InputError(f"{path} is damaged, or from a newer stg: {cause}. Without it the report has less.") from None
