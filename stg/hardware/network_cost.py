"""How long messages and collectives take on a placement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stg.collective import Collective
from stg.hardware.placement import Placement


class TierStep(NamedTuple):
    collective: Collective
    dimension: int
    input_bytes: int


def tier_steps(collective: Collective, input_bytes: int, extents: Sequence[int]) -> list[TierStep]:
    """A collective as one per dimension, so that the slow links carry only shards.

    `extents` counts the group's members along each dimension.
    """
    spanned = [dimension for dimension, extent in enumerate(extents) if extent > 1]
    steps = []
    if collective is Collective.ALL_TO_ALL:
        return [TierStep(collective, dimension, input_bytes) for dimension in spanned]
    if collective is not Collective.ALL_GATHER:
        for dimension in spanned if collective is Collective.REDUCE_SCATTER else spanned[:-1]:
            steps.append(TierStep(Collective.REDUCE_SCATTER, dimension, input_bytes))
            input_bytes = -(-input_bytes // extents[dimension])
    if collective is Collective.ALL_REDUCE:
        steps.append(TierStep(collective, spanned.pop(), input_bytes))
    if collective is not Collective.REDUCE_SCATTER:
        for dimension in reversed(spanned):
            steps.append(TierStep(Collective.ALL_GATHER, dimension, input_bytes))
            input_bytes *= extents[dimension]
    return steps


@dataclass(frozen=True)
class Span:
    """How a group lies in a placement: per dimension, its positions and the widest gap between them."""

    members: int
    extents: tuple[int, ...]
    gaps: tuple[int, ...]

    @property
    def is_grid(self) -> bool:
        return math.prod(self.extents) == self.members


def span_of(placement: Placement, members: NDArray[np.int64]) -> Span:
    extents, gaps = [], []
    for dimension, positions in zip(placement.dimensions, placement.coordinates(members).T, strict=True):
        used = np.flatnonzero(np.bincount(positions))
        steps = np.diff(used, append=used[0] + dimension.size)
        extents.append(len(used))
        gaps.append(int(np.minimum(steps, dimension.size - steps).max()))
    return Span(len(members), tuple(extents), tuple(gaps))


def message_ns(placement: Placement, pair: Span, size_bytes: int) -> int:
    """A message between the two members of `pair`. It streams through relays, so its slowest hop decides."""
    hops = [(d, gap) for d, gap in zip(placement.dimensions, pair.gaps, strict=True) if gap]
    latency_ns = sum(dimension.message_ns(0, gap) for dimension, gap in hops)
    return max(1, round(latency_ns + size_bytes / min(dimension.bytes_per_ns for dimension, _ in hops)))


def collective_ns(placement: Placement, span: Span, collective: Collective, input_bytes: int) -> int:
    """Rings, tier by tier. A group that is no grid runs one ring, at the pace of its slowest message."""
    if not span.is_grid:
        size_bytes = collective.message_bytes(input_bytes, span.members)
        return collective.ring_steps(span.members) * message_ns(placement, span, size_bytes)
    total_ns = 0.0
    for step in tier_steps(collective, input_bytes, span.extents):
        members = span.extents[step.dimension]
        size_bytes = step.collective.message_bytes(step.input_bytes, members)
        step_ns = placement.dimensions[step.dimension].message_ns(size_bytes, span.gaps[step.dimension])
        total_ns += step.collective.ring_steps(members) * step_ns
    return max(1, round(total_ns))
