"""Each distinct block as two small templates, forward and backward, with their time and memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from stg.errors import InputError
from stg.hardware.kernel_cost import kernel_ns
from stg.model.graph import Block, Role, Tensor
from stg.model.model import Model
from stg.model.ops import KINDS, flops
from stg.parallel.layout import Plan
from stg.parallel.shard import Phase, Reshard, ShardedBlock, Value, shard_block
from stg.synth.kernels import Kernel, Launch, launches
from stg.synth.links import collective_work
from stg.synth.setup import Setup
from stg.trace.template import Kind, Template, Work, ints
from stg.units import ELEMENT_BYTES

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
    launches: tuple[Launch, ...]  # one for each node of the template
    template: Template
    compute_ns: int
    elapsed_ns: int  # the kernels, and the collectives that they do not hide
    footprint: Footprint


@dataclass(frozen=True)
class LoweredBlock:
    sharded: ShardedBlock
    forward: Piece
    backward: Piece
    output_bytes: int
    parameter_elements: dict[Tensor, int]

    def piece(self, forward: bool) -> Piece:
        return self.forward if forward else self.backward


Blocks = dict[Block, LoweredBlock]


def lower_blocks(setup: Setup) -> Blocks:
    lowered = {}
    for block in setup.model.backward:
        sharded, forward, backward = _sharded(setup.model, block, setup.plan, setup.request.framework.fuse_projections)
        saved = {value for launch in backward for value in launch.inputs}
        output = sharded.forward.output
        lowered[block] = LoweredBlock(
            sharded,
            _piece(setup, forward, _footprint(setup, forward, sharded.forward, saved)),
            _piece(setup, backward, _footprint(setup, backward, sharded.backward, set())),
            value_bytes(setup, output) if output else 0,
            {tensor: setup.local_elements(tensor.dims, value.layout) for tensor, value in sharded.parameters.items()},
        )
    return lowered


@lru_cache(maxsize=64)
def _sharded(model: Model, block: Block, plan: Plan, fuse: bool) -> tuple[ShardedBlock, list[Launch], list[Launch]]:
    sharded = shard_block(block, model.backward[block], plan)
    return sharded, *launches(sharded.forward, sharded.backward, fuse)


def value_dtype(setup: Setup, value: Value) -> str:
    if value.tensor.role is Role.PARAMETER_GRADIENT:
        return setup.gradient_dtype
    return value.tensor.dtype or setup.request.job.dtype


def value_bytes(setup: Setup, value: Value) -> int:
    return setup.local_elements(value.tensor.dims, value.layout) * ELEMENT_BYTES[value_dtype(setup, value)]


def kernel_work(setup: Setup, name: str, op_class: str, dtype: str, count: int, moved_bytes: int) -> tuple[Work, int]:
    if max(count, moved_bytes) > MAX_WORK:
        raise InputError(f"the kernel {name} does more FLOPs or moves more bytes than a Chakra trace can hold")
    work = Work(name, Kind.COMPUTE, COMPUTE_STREAM, moved_bytes, count, op_class, dtype)
    return work, kernel_ns(setup.request.topology.device, op_class, dtype, count, moved_bytes)


def _moved_bytes(setup: Setup, kernel: Kernel) -> int:
    sizes = {value: value_bytes(setup, value) for value in (*kernel.inputs, *kernel.outputs)}
    if KINDS[kernel.parts[0].op.kind].op_class == "embedding":
        # Only the rows that are looked up are touched.
        rows = next(value for value in sizes if value.tensor.role is Role.ACTIVATION)
        table = next(value for value in sizes if value is not rows and value.tensor.role is not Role.DATA)
        sizes[table] = setup.local_elements(rows.tensor.dims, rows.layout) * ELEMENT_BYTES[value_dtype(setup, table)]
    # A parameter's gradient is added to that of the microbatches before, so it is read as well as written.
    return sum(size * (2 if value.tensor.role is Role.PARAMETER_GRADIENT else 1) for value, size in sizes.items())


def _timed(setup: Setup, launch: Launch) -> tuple[Work, int]:
    if isinstance(launch, Reshard):
        assert launch.collective is not None
        name = launch.source.tensor.name.partition("#")[0]
        name = f"{name[2:-1]}.grad" if name.startswith("d(") else name
        return collective_work(setup, name, launch.collective, launch.axis, value_bytes(setup, launch.source))
    first = launch.parts[0]
    op_class = KINDS[first.op.kind].op_class
    if op_class == "gemm" and not any(tensor.is_weight for tensor in (*first.op.inputs, *first.op.outputs)):
        op_class = "matmul"  # `gemm` is kept for products with a weight
    # An epilogue's few additions are left out, so that `gemm` FLOPs are those of the products alone.
    counted = [part for part in launch.parts if part.op.kind == first.op.kind]
    count = sum(flops(part.op, partial(setup.local_size, layout=part.layout)) for part in counted)
    dtype = "fp32" if op_class == "loss" else setup.request.job.dtype
    return kernel_work(setup, launch.name, op_class, dtype, count, _moved_bytes(setup, launch))


def _piece(setup: Setup, ordered: Sequence[Launch], footprint: Footprint) -> Piece:
    """A node follows the last one of its stream, the last kernel, and whatever makes its inputs."""
    nodes: list[Launch] = []
    timed: list[tuple[Work, int]] = []
    edges: list[tuple[int, int]] = []
    ends_ns: list[int] = []
    maker: dict[Value, int] = {}
    last_on: dict[str, int] = {}
    for launch in ordered:
        if isinstance(launch, Reshard) and launch.collective is None:
            if launch.source in maker:
                maker[launch.result] = maker[launch.source]
            continue
        node = len(nodes)
        work, duration_ns = _timed(setup, launch)
        awaited = {last_on[stream] for stream in (work.stream, COMPUTE_STREAM) if stream in last_on}
        awaited |= {maker[v] for v in launch.inputs if v in maker and timed[maker[v]][0].stream != COMPUTE_STREAM}
        edges += [(before, node) for before in awaited]
        ends_ns.append(max((ends_ns[before] for before in awaited), default=0) + duration_ns)
        maker |= dict.fromkeys(launch.outputs, node)
        last_on[work.stream] = node
        nodes.append(launch)
        timed.append((work, duration_ns))
    zeros = np.zeros(len(nodes), np.int64)
    works, durations = tuple(work for work, _ in timed), ints([duration for _, duration in timed])
    template = Template(works, ("",), np.arange(len(nodes)), zeros, durations, zeros, zeros[:0], zeros[:0])
    template = template.with_edges([before for before, _ in edges], [after for _, after in edges])
    compute_ns = sum(duration for work, duration in timed if work.kind is Kind.COMPUTE)
    return Piece(tuple(nodes), template, compute_ns, max(ends_ns), footprint)


def _footprint(setup: Setup, ordered: Sequence[Launch], phase: Phase, saved: set[Value]) -> Footprint:
    """A value lives from the launch that makes it to the last that reads it, here or in backward.

    A block frees its input and hands its output to the next block.
    """

    def held_bytes(value: Value) -> int:
        return value_bytes(setup, value) if value.tensor.role is Role.ACTIVATION else 0

    last_use = {value: launch for launch in ordered for value in (*launch.inputs, *launch.outputs)}
    level = peak = 0
    for launch in ordered:
        level += sum(map(held_bytes, launch.outputs))
        peak = max(peak, level)
        for value in {*launch.inputs, *launch.outputs}:
            if last_use[value] is launch and value not in saved and value is not phase.output:
                level -= held_bytes(value)
    if phase.output in saved:
        level += held_bytes(phase.output)  # the next block frees it, and so does this block's backward
    return Footprint(max(peak, level), level)
