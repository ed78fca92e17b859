"""The model spec as it is written."""

from typing import Any

from msgspec import Struct

from stg.inputs.checked import Count, SchemaVersion


class BlockSpec(Struct, frozen=True, omit_defaults=True):
    like: str | None = None
    forward: dict[str, str] = {}
    input: dict[str, str] = {}
    data: dict[str, str] = {}
    features: dict[str, str] = {}
    params: dict[str, str] = {}


class StackEntry(Struct, frozen=True):
    block: str | tuple[str, ...]  # several take turns
    repeat: str


class ShardingSpec(Struct, frozen=True, omit_defaults=True):
    tensor: tuple[str, ...] = ()
    vocabulary: str | None = None
    replicated: tuple[str, ...] = ()
    experts: str | None = None
    expert_tensor: tuple[str, ...] = ()


class HuggingFaceSpec(Struct, frozen=True, omit_defaults=True):
    """How a `config.json` maps to a family's sizes. Later entries of `sizes` beat earlier ones."""

    model_type: str
    sizes: dict[str, str]
    when_null: dict[str, str] = {}  # for fields where null means something other than the default
    layer_types: dict[str, str] = {}  # the block for each entry of the config's list of that name
    dense_block: str | None = None  # for the layers that `mlp_only_layers` and `decoder_sparse_step` leave dense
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
    batch_per_gpu: Count | None = None
    job: dict[str, Any] = {}
    huggingface: HuggingFaceSpec | None = None
