"""Each distinct block as small templates, one for each kind of pass, with their time and memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stg.errors import InputError
from stg.hardware.kernel_cost import kernel_ns
from stg.model.graph import Block, Role, Tensor
from stg.model.model import Layer, Model
from stg.model.ops import KINDS
from stg.model.recompute import Recompute, with_recompute
from stg.parallel.layout import Plan
from stg.parallel.schedules import SPLIT_BACKWARD, PassKind
from stg.parallel.shard import shard_block
from stg.parallel.steps import Compute, Reshard, ShardedBlock, Shift, Value
from stg.synth.kernels import Kernel, Launch, launches, split_backward
from stg.synth.legality import selected_steps
from stg.synth.links import collective_work, shift_work
from stg.synth.setup import Setup
from stg.synth.widths import Widths
from stg.trace.template import Kind, Template, Work, ints
from stg.units import bytes_of

COMPUTE_STREAM = "compute"
MAX_WORK = 2**62  # Chakra's FLOPs and bytes are 64-bit


@dataclass(frozen=True)
class Footprint:
    """What running something does to the activation memory in use: its highest rise, and what remains."""

    peak_bytes: int = 0
    net_bytes: int = 0

    def then(self, later: "Footprint") -> "Footprint":
        return Footprint(max(self.peak_bytes, self.net_bytes + later.peak_bytes), self.net_bytes + later.net_bytes)


@dataclass(frozen=True)
class Piece:
    template: Template  # the meaning of each node is its launch
    compute_ns: int
    elapsed_ns: int  # the kernels, and the collectives that they do not hide
    footprint: Footprint


class HeldParameter(NamedTuple):
    tensor: Tensor
    elements: int
    expert: bool
    narrow: bool
    unreduced_over: str | None  # tp or etp, if that group has yet to sum its gradient
    looked_up: int  # of an embedding bag: the elements that one microbatch reads


@dataclass(frozen=True)
class LoweredBlock:
    sharded: ShardedBlock
    widths: Widths
    pieces: dict[PassKind, Piece]
    output_bytes: int
    parameters: list[HeldParameter]

    @property
    def compute_ns(self) -> int:
        return self.pieces["forward"].compute_ns + self.pieces["backward"].compute_ns


Blocks = dict[Block, LoweredBlock]
# Layers of one block differ only under skewed routing.
LoweredLayers = Callable[[Layer], LoweredBlock]


def by_layer(blocks: Blocks) -> LoweredLayers:
    return lambda layer: blocks[layer.block]


def lower_blocks(setup: Setup) -> Blocks:
    return {block: lower_block(setup, block) for block in setup.model.backward}


def lower_block(setup: Setup, block: Block) -> LoweredBlock:
    request = setup.request
    repeated = any(layer.repeated and layer.block is block for layer in setup.model.layers)
    recompute = (request.job.recompute if repeated else "none", selected_steps(request))
    sharded, forward, backward = _sharded(setup.model, block, setup.plan, recompute, request.framework.fuse_projections)
    widths = Widths(setup, sharded, repeated)
    # Each pass, what it hands on, and the launches that come later and so keep its values alive.
    passes: dict[PassKind, tuple[list[Launch], Value | None, list[Launch]]] = {
        "forward": (forward, sharded.forward.output, backward),
        "backward": (backward, sharded.backward.output, []),
    }
    if setup.strategy.schedule in SPLIT_BACKWARD:
        inputs, weights = split_backward(backward, sharded.backward.output)
        passes |= {"inputs": (inputs, sharded.backward.output, weights), "weights": (weights, None, [])}
    pieces = {
        kind: _piece(widths, own, _footprint(widths, own, result, later))
        for kind, (own, result, later) in passes.items()
    }
    bags = (step for step in sharded.forward.steps if isinstance(step, Compute) and step.op.kind == "embedding_bag")
    looked_up = {step.op.inputs[1]: setup.flops(step) for step in bags}
    parameters = [
        HeldParameter(
            tensor,
            setup.local_elements(tensor.dims, value.layout),
            setup.plan.is_expert(tensor.dims),
            value in widths.narrow,
            next(iter({"tp", "etp"} & sharded.gradients[tensor].layout.partial), None),
            looked_up.get(tensor, 0),
        )
        for tensor, value in sharded.parameters.items()
    ]
    output = sharded.forward.output
    return LoweredBlock(sharded, widths, pieces, widths.bytes(output) if output else 0, parameters)


@lru_cache(maxsize=256)
def _sharded(
    model: Model, block: Block, plan: Plan, recompute: tuple[Recompute, frozenset[str]], fuse: bool
) -> tuple[ShardedBlock, list[Launch], list[Launch]]:
    sharded = shard_block(block, with_recompute(block, model.backward[block], *recompute), plan)
    return sharded, *launches(sharded.forward, sharded.backward, fuse)


def kernel_work(setup: Setup, name: str, op_class: str, dtype: str, count: int, moved_bytes: int) -> tuple[Work, int]:
    if max(count, moved_bytes) > MAX_WORK:
        raise InputError(f"the kernel {name} does more FLOPs or moves more bytes than a Chakra trace can hold")
    work = Work(name, Kind.COMPUTE, COMPUTE_STREAM, moved_bytes, count, op_class, dtype)
    return work, kernel_ns(setup.request.topology.device, op_class, dtype, count, moved_bytes)


def _moved_bytes(widths: Widths, kernel: Kernel) -> int:
    sizes = {value: widths.bytes(value, kernel.parts[0]) for value in kernel.inputs}
    sizes |= {value: widths.bytes(value) for value in kernel.outputs}
    if KINDS[kernel.parts[0].op.kind].op_class == "embedding":
        # Only the rows that are looked up are touched.
        table = next(value for value in sizes if value.tensor.is_weight)
        sizes[table] = bytes_of(widths.setup.flops(kernel.parts[0]), widths.dtype(table))
    # A parameter's gradient is added to that of the microbatches before, so it is read as well as written.
    return sum(size * (2 if value.tensor.role is Role.PARAMETER_GRADIENT else 1) for value, size in sizes.items())


def _timed(widths: Widths, launch: Launch) -> Iterator[tuple[Work, int]]:
    setup = widths.setup
    if isinstance(launch, Shift):
        size_bytes = sum(map(widths.bytes, launch.inputs))
        yield from (
            shift_work(setup, launch.name, launch.direction, kind, size_bytes) for kind in (Kind.SEND, Kind.RECV)
        )
    elif isinstance(launch, Reshard) and launch.collective is not None:
        name = launch.source.tensor.name.partition("#")[0].replace("'", ".again")
        name = f"{name[2:-1]}.grad" if name.startswith("d(") else name
        group = "batch" if launch.axis == "dp" else launch.axis
        yield collective_work(setup, name, launch.collective, group, widths.bytes(launch.source, launch))
    elif isinstance(launch, Kernel):
        first = launch.parts[0]
        op_class = KINDS[first.op.kind].op_class
        if op_class == "gemm" and not any(tensor.is_weight for tensor in (*first.op.inputs, *first.op.outputs)):
            op_class = "matmul"  # `gemm` is kept for products with a weight
        # An epilogue's few additions are left out, so that `gemm` FLOPs are those of the products alone.
        count = sum(setup.flops(part) for part in launch.parts if part.op.kind == first.op.kind)
        dtype = (
            "fp32" if op_class == "loss" else setup.request.job.dtype if first in widths.narrow_steps else setup.dtype
        )
        yield kernel_work(setup, launch.name, op_class, dtype, max(count, 1), _moved_bytes(widths, launch))


def _piece(widths: Widths, ordered: Sequence[Launch], footprint: Footprint) -> Piece:
    """A node follows the last one of its stream, the last kernel, and whatever makes its inputs."""
    timed: list[tuple[Work, int]] = []
    edges: list[tuple[int, int]] = []
    ends_ns: list[int] = []
    maker: dict[Value, int] = {}
    last_on: dict[str, int] = {}
    for launch in ordered:
        makers = {maker[value] for value in launch.inputs if value in maker}
        node = max(makers, default=None)  # a slice has no node, so passes its source's on
        for work, duration_ns in _timed(widths, launch):
            node = len(timed)
            awaited = {last_on[stream] for stream in (work.stream, COMPUTE_STREAM) if stream in last_on}
            awaited |= {other for other in makers if timed[other][0].stream != COMPUTE_STREAM}
            edges += [(before, node) for before in awaited]
            ends_ns.append(max((ends_ns[before] for before in awaited), default=0) + duration_ns)
            last_on[work.stream] = node
            timed.append((replace(work, meaning=launch), duration_ns))
        if node is not None:
            maker |= dict.fromkeys(launch.outputs, node)
    zeros = np.zeros(len(timed), np.int64)
    works, durations = tuple(work for work, _ in timed), ints([duration for _, duration in timed])
    template = Template(works, ("",), np.arange(len(timed)), zeros, durations, zeros, zeros[:0], zeros[:0])
    template = template.with_edges([before for before, _ in edges], [after for _, after in edges])
    compute_ns = sum(duration for work, duration in timed if work.kind is Kind.COMPUTE)
    return Piece(template, compute_ns, max(ends_ns, default=0), footprint)


def _footprint(widths: Widths, ordered: Sequence[Launch], result: Value | None, later: Sequence[Launch]) -> Footprint:
    """A value lives from the launch that makes it to the last that reads it, here or later.

    A block frees its input and hands its result to the next block.
    """

    def held_bytes(value: Value) -> int:
        return widths.bytes(value) if value.tensor.role is Role.ACTIVATION else 0

    saved = {value for launch in later for value in launch.inputs}
    last_use = {value: launch for launch in ordered for value in (*launch.inputs, *launch.outputs)}
    level = peak = 0
    for launch in ordered:
        level += sum(map(held_bytes, launch.outputs))
        peak = max(peak, level)
        for value in {*launch.inputs, *launch.outputs}:
            if last_use[value] is launch and value not in saved and value is not result:
                level -= held_bytes(value)
    if result in saved:
        level += held_bytes(result)  # the next block frees it, and so does this block's later pass
    return Footprint(max(peak, level), level)
