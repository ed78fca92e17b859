"""A Hugging Face `config.json` as a spec of its family."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stg.errors import InputError, listing, unknown
from stg.inputs.documents import Text, fault
from stg.model.spec import HuggingFaceSpec, Spec, StackEntry


def is_hub_id(name: str) -> bool:
    """`owner/name`, unless it could be meant as a path: a mistyped path must not go out to the network."""
    match = re.fullmatch(r"(\w[\w.-]{0,95})/\w[\w.-]{0,95}", name)
    return bool(match and not Path(match[1]).exists() and not name.lower().endswith((".json", ".yaml", ".yml")))


def download_config(hub_id: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"there is no file {hub_id}. To read it as a hub id, install huggingface_hub, which is stg's `hub` extra."
        ) from None
    try:
        return Path(hf_hub_download(str(hub_id), "config.json"))
    except Exception as cause:  # the library raises its own, its HTTP client's and the system's
        reason = next((line for line in str(cause).splitlines() if line.strip()), type(cause).__name__)
        raise InputError(f"cannot get config.json of {hub_id} from the Hugging Face hub: {reason}") from None


def spec_from_config(config: dict[str, Any], path: Path, specs: Sequence[Spec]) -> Spec:
    """A family's own sizes are the library's defaults, so absent and null fields keep them."""
    place = Text("", str(path))
    families = {spec.huggingface.model_type: (spec, spec.huggingface) for spec in specs if spec.huggingface}
    model_type = str(config.get("model_type") or "").strip().lower()
    if model_type not in families:
        cause = unknown("model_type", config["model_type"], families) if model_type else "it names no model_type"
        raise fault(place, cause)
    family, mapping = families[model_type]
    if refused := [field for field in mapping.unsupported if config.get(field)]:
        raise fault(place, f"stg has no spec for {model_type} with {listing(refused, 'and')}")
    sizes = dict(family.sizes)
    for field, size in mapping.sizes.items():
        value: Any = config
        for part in field.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is None and field in config:
            value = mapping.when_null.get(field)
        if value is not None:
            sizes[size] = Text(str(value), f"{path}, {field}")
    return replace(
        family,
        name=path.absolute().parent.name if path.name == "config.json" else path.stem,
        description=f"a {model_type} config",
        sizes=sizes,
        stack=_stack(family, _layer_blocks(config, mapping, sizes["layers"], place)),
        huggingface=None,
    )


def _layer_blocks(config: dict[str, Any], mapping: HuggingFaceSpec, layers: str, place: Text) -> list[str]:
    """The block of each layer, where the config spells that out."""
    types, dense, step = config.get("layer_types"), config.get("mlp_only_layers"), config.get("decoder_sparse_step")
    if mapping.layer_types and isinstance(types, list):
        for name in types:
            if str(name) not in mapping.layer_types:
                raise fault(place, unknown("entry of layer_types", name, mapping.layer_types))
        return [mapping.layer_types[name] for name in types]
    if mapping.dense_block and (dense or step not in (None, 1)):
        step, dense = step or 1, dense or []
        if not (isinstance(dense, list) and isinstance(step, int) and layers.isdecimal() and len(layers) < 6):
            raise fault(place, "mlp_only_layers must be a list, and decoder_sparse_step a whole number")
        return [mapping.dense_block if n in dense or (n + 1) % step else "layer" for n in range(int(layers))]
    return []


def _stack(family: Spec, blocks: list[str]) -> tuple[str | StackEntry, ...]:
    """The blocks' shortest repeating pattern, so that `--set layers` still works."""
    if not blocks:
        return family.stack
    period = next(n for n in range(1, len(blocks) + 1) if blocks[n:] == blocks[: len(blocks) - n])
    return family.stack[0], StackEntry(tuple(blocks[:period]), "layers"), family.stack[-1]
