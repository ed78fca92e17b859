"""The habits of a training framework that shape a trace."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from stg.inputs.checked import Count, SchemaVersion, convert
from stg.inputs.documents import read_document
from stg.inputs.presets import find, preset_paths
from stg.units import Dtype


class Framework(Struct, frozen=True, kw_only=True):
    schema_version: SchemaVersion = 1
    name: str = ""
    description: str = ""
    gradient_dtype: Dtype
    vocab_multiple: Count  # each tensor-parallel rank's share of the vocabulary is padded to this
    fuse_projections: bool  # products of one input with several weights are one kernel
    overlap_grad_reduce: bool
    bucket_elements: Count
    bucket_elements_per_rank: Count
    selective: str = "attention"  # op classes and steps, with commas between
    regather_inputs: bool = True  # backward gathers a sequence-parallel input again, so it is saved cut
    defer_replicated_gradients: bool = True  # those of norms are summed over tp once a step, not in each pass
    log_every_step: bool = True
    job: dict[str, Any] = {}  # default options


def framework_presets() -> dict[str, Path]:
    return preset_paths("frameworks")


def load_framework(name: str) -> Framework:
    path = find(name, "framework", framework_presets())
    framework = convert(read_document(path), Framework, str(path))
    return replace(framework, name=framework.name or path.stem)
