"""The parameters that one pipeline rank holds, and how their gradients are reduced."""

from dataclasses import dataclass

from stg.model.model import Parameter
from stg.parallel.buckets import Bucket, Gradient, fill_buckets
from stg.parallel.layout import TENSOR_AXIS
from stg.synth.pieces import Blocks
from stg.synth.setup import Setup
from stg.units import ELEMENT_BYTES


@dataclass(frozen=True)
class Tie:
    """A weight of which other pipeline ranks hold copies."""

    name: str
    number: int  # in `Setup.tied_holders`
    elements: int


@dataclass(frozen=True)
class Holdings:
    buckets: dict[int, list[Bucket]]  # by stage
    elements: int  # padding included
    updated_elements: int  # those whose optimizer state is here
    replicated_elements: int  # whole on every tensor-parallel rank, but each sees only some of the tokens
    ties: list[Tie]


def optimizer_state_bytes(setup: Setup) -> int:
    """Per element: Adam's two moments, and a master weight unless the weight is fp32 itself."""
    return ELEMENT_BYTES["fp32"] * (2 if setup.request.job.dtype == "fp32" else 3)


def holdings_of(setup: Setup, blocks: Blocks, pipeline_rank: int) -> Holdings:
    framework, pp, dp = setup.request.framework, setup.strategy.pp, setup.strategy.dp
    shards = dp if setup.request.job.zero == 1 else None
    tied = {name for pair in setup.model.ties.items() for name, _ in pair}
    ties, shared = [], set[Parameter]()
    for number, (owner, holders) in enumerate(setup.tied_holders.items()):
        shared.update(holders.values())
        if len(holders) > 1 and pipeline_rank in holders:
            block = next(layer.block for layer in setup.model.layers if layer.name == owner[0])
            ties.append(Tie(f"{owner[0]}.{owner[1].name}", number, blocks[block].parameter_elements[owner[1]]))
    skipped = set(setup.model.ties) - shared  # they use a copy that is on this rank already
    buckets, replicated = {}, 0
    for stage in range(pipeline_rank, len(setup.stages), pp):
        gradients = []
        for layer in reversed(setup.stages[stage]):
            lowered = blocks[layer.block]
            for tensor, elements in reversed(lowered.parameter_elements.items()):
                is_tied = layer.name in tied
                if not (is_tied and (layer.name, tensor) in skipped):
                    gradients.append(Gradient(elements, layer.name, is_tied and (layer.name, tensor) in shared))
                    replicated += elements * (TENSOR_AXIS in lowered.sharded.gradients[tensor].layout.partial)
        # Later stages end their backward passes early, so the pipeline's drain already hides their reduction.
        cut = framework.overlap_grad_reduce and stage == 0
        limit = max(framework.bucket_elements, framework.bucket_elements_per_rank * dp) if cut else None
        buckets[stage] = fill_buckets(gradients, limit, shards)
    total = sum(bucket.elements for filled in buckets.values() for bucket in filled)
    return Holdings(buckets, total, total // (shards or 1), replicated, ties)
