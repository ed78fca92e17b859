"""The model spec as it is written, and how `--model` finds one."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stg.errors import listing, unknown
from stg.inputs.checked import SchemaVersion, convert
from stg.inputs.documents import Text, fault, read_document
from stg.inputs.presets import find, preset_paths


class BlockSpec(Struct, frozen=True, omit_defaults=True):
    forward: dict[str, str]
    input: dict[str, str] = {}
    data: dict[str, str] = {}
    params: dict[str, str] = {}


class StackEntry(Struct, frozen=True):
    block: str
    repeat: str


class ShardingSpec(Struct, frozen=True, omit_defaults=True):
    tensor: tuple[str, ...] = ()
    vocabulary: str | None = None
    replicated: tuple[str, ...] = ()


class HuggingFaceSpec(Struct, frozen=True, omit_defaults=True):
    """How a `config.json` maps to a family's sizes. Later entries of `sizes` beat earlier ones."""

    model_type: str
    sizes: dict[str, str]
    unsupported: tuple[str, ...] = ()


class Spec(Struct, frozen=True, omit_defaults=True):
    schema_version: SchemaVersion = 1
    name: str = ""
    description: str = ""
    extends: str | None = None
    sizes: dict[str, str] = {}
    dims: dict[str, str] = {}
    blocks: dict[str, BlockSpec] = {}
    stack: tuple[str | StackEntry, ...] = ()
    ties: dict[str, str] = {}
    sharding: ShardingSpec | None = None
    job: dict[str, Any] = {}
    huggingface: HuggingFaceSpec | None = None


def model_presets() -> dict[str, Path]:
    return preset_paths("model_specs")


def _families() -> dict[str, Path]:
    return preset_paths("model_specs/families")


def load_spec(name: str) -> Spec:
    """A preset, a spec file, a Hugging Face `config.json` or its folder, with `extends` merged in."""
    return _load(find(name, "model", model_presets()), ())


def _load(path: Path, extended_by: tuple[Path, ...]) -> Spec:
    if path.is_dir():
        path /= "config.json"
    document = read_document(path)
    if "model_type" in document or "architectures" in document:
        return _from_huggingface(document, path)
    spec = convert(document, Spec, str(path))
    spec = replace(spec, name=spec.name or path.stem, huggingface=None)
    if spec.extends is None:
        return spec
    chain = (*extended_by, path.resolve())
    base_path = find(spec.extends, "model", model_presets() | _families(), path.parent)
    if base_path.resolve() in chain or len(chain) > 16:
        raise fault(spec.extends, f"{path.name} extends itself, or is more than 16 files deep")
    base = _load(base_path, chain)
    return replace(
        spec,
        extends=None,
        sizes=base.sizes | spec.sizes,
        dims=base.dims | spec.dims,
        blocks=base.blocks | spec.blocks,
        ties=base.ties | spec.ties,
        job=base.job | spec.job,
        stack=spec.stack or base.stack,
        sharding=spec.sharding or base.sharding,
    )


def _from_huggingface(config: dict[str, Any], path: Path) -> Spec:
    """A family's own sizes are the library's defaults, so absent and null fields keep them."""
    place = Text("", str(path))
    specs = [convert(read_document(file), Spec, str(file)) for file in _families().values()]
    families = {spec.huggingface.model_type: (spec, spec.huggingface) for spec in specs if spec.huggingface}
    model_type = str(config.get("model_type")).strip().lower()
    if model_type not in families:
        raise fault(place, unknown("model_type", config.get("model_type"), families))
    family, mapping = families[model_type]
    if refused := [field for field in mapping.unsupported if config.get(field)]:
        raise fault(place, f"stg has no spec for {model_type} with {listing(refused, 'and')}")
    sizes = dict(family.sizes)
    for field, size in mapping.sizes.items():
        value: Any = config
        for part in field.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is not None:
            sizes[size] = Text(str(value), f"{path}, {field}")
    name = path.resolve().parent.name if path.name == "config.json" else path.stem
    return replace(family, name=name, description=f"a {model_type} config", sizes=sizes, huggingface=None)
