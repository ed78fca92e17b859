"""The most memory that a rank needs during a step."""

from dataclasses import dataclass

from stg.parallel.schedules import schedule
from stg.synth.holdings import Holdings, optimizer_state_bytes
from stg.synth.pieces import Blocks, Footprint
from stg.synth.setup import Setup
from stg.units import ELEMENT_BYTES


@dataclass(frozen=True)
class Memory:
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int

    @property
    def peak_bytes(self) -> int:
        return self.weights_bytes + self.gradients_bytes + self.optimizer_bytes + self.activations_bytes


def _pass_footprint(setup: Setup, blocks: Blocks, stage: int, forward: bool) -> Footprint:
    """From the arrival of its input to the departure of its output."""
    layers = setup.stages[stage]
    before = blocks[setup.stages[stage - 1][-1].block].output_bytes if stage else 0
    after = blocks[layers[-1].block].output_bytes
    received, sent = (before, after) if forward else (after, before)
    footprint = Footprint(received, received)
    for layer in layers if forward else reversed(layers):
        footprint = footprint.then(blocks[layer.block].piece(forward).footprint)
    return footprint.then(Footprint(0, -sent))


def memory_of(setup: Setup, blocks: Blocks, holdings: Holdings, pipeline_rank: int) -> Memory:
    strategy = setup.strategy
    footprints = {
        (stage, forward): _pass_footprint(setup, blocks, stage, forward)
        for stage in holdings.buckets
        for forward in (True, False)
    }
    # Once a one-forward-one-backward schedule is under way, it repeats itself every pp microbatches.
    microbatches = setup.microbatches if strategy.schedule == "gpipe" else min(setup.microbatches, 4 * strategy.pp)
    level = peak = 0
    for stage, _, forward in schedule(strategy.schedule, pipeline_rank, strategy.pp, strategy.vpp, microbatches):
        footprint = footprints[stage, forward]
        peak = max(peak, level + footprint.peak_bytes)
        level += footprint.net_bytes
    return Memory(
        holdings.elements * setup.element_bytes,
        holdings.elements * ELEMENT_BYTES[setup.gradient_dtype],
        holdings.updated_elements * optimizer_state_bytes(setup),
        peak,
    )
