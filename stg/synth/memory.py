"""The most memory that a rank needs during a step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain
from operator import add

from stg.parallel.schedules import PassKind
from stg.synth.holdings import Holdings, offloaded_bytes, optimizer_state_bytes, second_copy_bytes
from stg.synth.pieces import Footprint, LoweredLayers
from stg.synth.setup import Setup
from stg.units import ELEMENT_BYTES, bytes_of


@dataclass(frozen=True)
class Memory:
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    slack_bytes: int  # reserved by the allocator, but not in use

    @property
    def peak_bytes(self) -> int:
        return sum(vars(self).values())


def _pass_footprint(setup: Setup, lowered: LoweredLayers, stage: int, kind: PassKind) -> Footprint:
    """From the arrival of its input to the departure of its output."""
    layers = setup.stages[stage]
    before = lowered(setup.stages[stage - 1][-1]).output_bytes if stage else 0
    after = lowered(layers[-1]).output_bytes
    received, sent = {"forward": (before, after), "weights": (0, 0)}.get(kind, (after, before))
    footprint = Footprint(received, received)
    for layer in layers if kind == "forward" else reversed(layers):
        footprint = footprint.then(lowered(layer).pieces[kind].footprint)
    return footprint.then(Footprint(0, -sent))


def _telling_microbatches(setup: Setup, quick: bool) -> int:
    """Once under way, every schedule but GPipe repeats itself each pp microbatches, so a few rounds show its peak."""
    name = setup.strategy.schedule
    if name == "gpipe":
        return setup.microbatches
    rounds = 2 if name == "1f1b" else 4
    if quick and name in ("1f1b", "interleaved"):
        rounds = 1
    return min(setup.microbatches, rounds * setup.strategy.pp)


def _activations_bytes(setup: Setup, lowered: LoweredLayers, pipeline_rank: int, microbatches: int) -> int:
    slots = list(chain.from_iterable(setup.rhythm(pipeline_rank, microbatches)))
    footprints = {slot: _pass_footprint(setup, lowered, *slot) for slot in set(slots)}
    rises = {slot: footprint.peak_bytes for slot, footprint in footprints.items()}
    changes = {slot: footprint.net_bytes for slot, footprint in footprints.items()}
    levels: Iterator[int] = accumulate(map(changes.__getitem__, slots), initial=0)
    return int(max(map(add, levels, map(rises.__getitem__, slots))))


def memory_of(
    setup: Setup, lowered: LoweredLayers, holdings: Holdings, pipeline_rank: int, quick: bool = False
) -> Memory:
    """`quick` gives a lower bound, from the first microbatches alone."""
    job = setup.request.job
    weights = gradients = holdings.elements
    if job.zero >= 2:
        units: Counter[str] = Counter()
        for bucket in holdings.all_buckets:
            units[bucket.layer] += bucket.elements
        largest = [elements for _, elements in units.most_common(2)]
        # Beside the shards, a unit's gradient is whole until it is reduced.
        deferred = job.zero == 3 and setup.strategy.pp > 1
        whole = holdings.elements if deferred else sum(largest[:1])
        if setup.pairs_passes:  # a pair reduces nothing until it ends
            whole = max(whole, *(sum(bucket.elements for bucket in stage) for stage in holdings.buckets.values()))
        gradients = holdings.updated_elements + whole
        if setup.reshards_weights:
            weights = sum(largest)  # the unit that runs, and the one that is prefetched
    narrow = holdings.narrow_elements * weights // max(holdings.elements, 1)
    narrow_bytes = bytes_of(narrow, job.dtype) + second_copy_bytes(setup, narrow)
    activations_bytes = _activations_bytes(setup, lowered, pipeline_rank, _telling_microbatches(setup, quick))
    return Memory(
        (weights - narrow) * setup.element_bytes + narrow_bytes + holdings.tables.elements * ELEMENT_BYTES["fp32"],
        (gradients + holdings.touched_elements) * ELEMENT_BYTES[setup.gradient_dtype],
        holdings.updated_elements * (optimizer_state_bytes(setup) - offloaded_bytes(setup)),
        activations_bytes,
        round(activations_bytes * setup.request.framework.allocator_slack),
    )
