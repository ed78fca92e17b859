"""One training step as a trace: the scheduled passes, their messages, gradient reduction and the update."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from stg.collective import Collective
from stg.errors import InputError
from stg.model.model import Layer
from stg.parallel.buckets import Bucket
from stg.parallel.schedules import Pass, schedule
from stg.synth.holdings import Holdings, optimizer_state_bytes
from stg.synth.links import bind, collective_work, group_size, message_work, tie_reduce_work
from stg.synth.pieces import COMPUTE_STREAM, Blocks, kernel_work
from stg.synth.setup import Setup
from stg.synth.tensor_names import TensorNames, boundary_name
from stg.trace.builder import TemplateBuilder
from stg.trace.template import Kind, Template, Work, single
from stg.trace.trace import GroupTable, Trace
from stg.units import ELEMENT_BYTES

MAX_DISTINCT_NODES = 20_000_000
PASS_CLASS = "pass"
ADAM_FLOPS = 14  # per element: clipping, two moments, weight decay and the update
SCALAR_BYTES = 4


def step_trace(setup: Setup, blocks: Blocks, holdings: Sequence[Holdings], outline: bool = False) -> Trace:
    """The logical trace: whole groups, direct messages, and a real GPU's streams.

    In an `outline`, each run of layers is one node of the same duration. It takes the same time to the
    nanosecond, because nothing inside a layer waits for anything outside its tensor-parallel group.
    """
    if not outline:
        pieces = (blocks[layer.block].piece(forward) for layer in setup.model.layers for forward in (True, False))
        nodes = setup.microbatches * sum(len(piece.template) for piece in pieces)
        if nodes > MAX_DISTINCT_NODES:
            raise InputError(
                f"one replica of this job has {nodes:,} nodes; the limit is {MAX_DISTINCT_NODES:,}. "
                f"Use a global batch that gives fewer than its {setup.microbatches:,} microbatches."
            )
    table = GroupTable()
    cohorts = []
    for rank, held in enumerate(holdings):
        cohorts += bind(setup, _RankStep(setup, blocks, held, rank, outline).template(), rank, table)
    return Trace(tuple(cohorts), table.groups())


class _RankStep:
    def __init__(self, setup: Setup, blocks: Blocks, holdings: Holdings, rank: int, outline: bool) -> None:
        self.setup, self.blocks, self.holdings, self.rank, self.outline = (setup, blocks, holdings, rank, outline)
        self.builder = TemplateBuilder()
        tracked = setup.request.job.track_memory and not outline
        self.tensors = TensorNames(setup, blocks, holdings) if tracked else None
        self.cursor: list[int] = []  # what the next kernel waits for
        self.side_streams: dict[str, list[int]] = {}  # the last node of each stream that runs beside it
        self.parts: dict[object, Template] = {}
        self.gradient_bytes = ELEMENT_BYTES[setup.gradient_dtype]
        self.sharded_optimizer = setup.request.job.zero == 1
        self.buckets: list[Bucket] = []  # in the order in which they are reduced

    def template(self) -> Template:
        setup, strategy = self.setup, self.setup.strategy
        elements = self.holdings.elements
        self.kernel("zero_gradients", elements, elements * self.gradient_bytes)
        for scheduled in schedule(strategy.schedule, self.rank, strategy.pp, strategy.vpp, setup.microbatches):
            self.run_pass(scheduled)
        if not setup.request.framework.overlap_grad_reduce:
            self.reduce([bucket for buckets in self.holdings.buckets.values() for bucket in buckets])
        self.cursor = [*self.cursor, *(node for nodes in self.side_streams.values() for node in nodes)]
        self.finish_gradients()
        self.update()
        return self.builder.build()

    def then(self, part: Template, prefix: str = "", tag: int = 0) -> None:
        self.cursor = self.builder.add(part, self.cursor, prefix, tag)

    def beside(self, part: Template, prefix: str, tag: int = 0) -> None:
        stream = part.works[0].stream
        after = self.cursor + self.side_streams.get(stream, [])
        self.side_streams[stream] = self.builder.add(part, after, prefix, tag)

    def kernel(self, name: str, flops: int, moved_bytes: int) -> None:
        if flops:
            work, duration_ns = kernel_work(self.setup, name, "optimizer", "fp32", flops, moved_bytes)
            self.then(single(replace(work, reads=self.tensors.resident) if self.tensors else work, duration_ns))

    def collective(self, name: str, collective: Collective, group: str, input_bytes: int, prefix: str = "") -> None:
        if input_bytes and group_size(self.setup, group) > 1:
            self.then(single(*collective_work(self.setup, name, collective, group, input_bytes)), prefix)

    def run_pass(self, scheduled: Pass) -> None:
        stage, microbatch, forward = scheduled
        direction = 1 if forward else -1
        self.message(Kind.RECV, scheduled, stage - direction)
        last = not forward and microbatch == self.setup.microbatches - 1
        reducing = last and self.setup.request.framework.overlap_grad_reduce and self.setup.strategy.dp > 1
        layers = self.setup.stages[stage]
        done, buckets = len(layers), list[Bucket]()
        if reducing:
            names = [layer.name for layer in layers]
            for name, completed in groupby(self.holdings.buckets[stage], key=lambda bucket: bucket.layer):
                self.reduce(buckets)
                self.layers(scheduled, names.index(name), done)
                done, buckets = names.index(name), list(completed)
        self.layers(scheduled, 0, done)
        # The message goes first: the next stage waits for it, and nothing waits for the bucket yet.
        self.message(Kind.SEND, scheduled, stage + direction)
        self.reduce(buckets)

    def layers(self, scheduled: Pass, start: int, end: int) -> None:
        if start == end:
            return
        stage, microbatch, forward = scheduled
        key = (stage, forward, start, end)
        if key not in self.parts:
            layers = self.setup.stages[stage][start:end]
            self.parts[key] = self.joined(layers if forward else layers[::-1], forward)
        self.then(self.parts[key], f"mb{microbatch}.")

    def joined(self, layers: Sequence[Layer], forward: bool) -> Template:
        pieces = [self.blocks[layer.block].piece(forward) for layer in layers]
        if self.outline:
            work = Work("forward" if forward else "backward", Kind.COMPUTE, COMPUTE_STREAM, 0, op_class=PASS_CLASS)
            return single(work, sum(piece.elapsed_ns for piece in pieces))
        builder = TemplateBuilder()
        cursor: list[int] = []
        for layer, piece in zip(layers, pieces, strict=True):
            part = self.tensors.of_layer(layer, forward) if self.tensors else piece.template
            cursor = builder.add(part, cursor, f"{layer.name}.")
        return builder.build()

    def message(self, kind: Kind, scheduled: Pass, other_stage: int) -> None:
        setup, stages = self.setup, self.setup.stages
        if not 0 <= other_stage < len(stages):
            return
        stage, microbatch, forward = scheduled
        boundary = min(stage, other_stage)
        last_layer = stages[boundary][-1]
        key = (kind, forward, last_layer if self.tensors else last_layer.block)
        if key not in self.parts:
            size_bytes = self.blocks[last_layer.block].output_bytes
            what, other = "activation" if forward else "gradient", other_stage % setup.strategy.pp
            work, duration_ns = message_work(setup, what, kind, self.rank, other, size_bytes)
            if self.tensors:
                carried = ((boundary_name(last_layer, forward), size_bytes),)
                work = replace(work, reads=carried) if kind is Kind.SEND else replace(work, writes=carried)
            self.parts[key] = single(work, duration_ns)
        tag = 2 * (microbatch * len(stages) + boundary) + (not forward)
        (self.beside if kind is Kind.SEND else self.then)(self.parts[key], f"mb{microbatch}.stage{stage}.", tag)

    def reduce(self, buckets: Sequence[Bucket]) -> None:
        collective = Collective.REDUCE_SCATTER if self.sharded_optimizer else Collective.ALL_REDUCE
        for bucket in buckets if self.setup.strategy.dp > 1 else ():
            timed = collective_work(self.setup, "gradients", collective, "dp", bucket.elements * self.gradient_bytes)
            self.beside(single(*timed), f"bucket{len(self.buckets)}.")
            self.buckets.append(bucket)

    def finish_gradients(self) -> None:
        replicated_bytes = self.holdings.replicated_elements * self.gradient_bytes
        self.collective("replicated_gradients", Collective.ALL_REDUCE, "tp", replicated_bytes)
        for tie in self.holdings.ties:
            size_bytes = tie.elements * self.gradient_bytes
            self.then(single(*tie_reduce_work(self.setup, f"{tie.name}.grad", tie.number, size_bytes)))

    def update(self) -> None:
        setup, elements = self.setup, self.holdings.updated_elements
        self.kernel("gradient_norm", 2 * elements, elements * self.gradient_bytes)
        norm_group = "world" if self.sharded_optimizer else "model"
        self.collective("gradient_norm", Collective.ALL_REDUCE, norm_group, SCALAR_BYTES)
        weight_bytes = setup.element_bytes * (2 if setup.request.job.dtype == "fp32" else 1)
        moved_bytes = self.gradient_bytes + 2 * optimizer_state_bytes(setup) + weight_bytes
        self.kernel("adam", ADAM_FLOPS * elements, elements * moved_bytes)
        # Last reduced is first gathered: the next forward pass starts with those weights.
        for number, bucket in reversed(list(enumerate(self.buckets))) if self.sharded_optimizer else ():
            shard_bytes = bucket.elements // setup.strategy.dp * setup.element_bytes
            self.collective("weights", Collective.ALL_GATHER, "dp", shard_bytes, f"bucket{number}.")
        for name in ("update_succeeded", "gradient_norm", "learning_rate"):
            self.collective(f"log.{name}", Collective.ALL_REDUCE, "model", SCALAR_BYTES)
        if self.rank == setup.strategy.pp - 1:
            self.collective("log.loss", Collective.ALL_REDUCE, "dp", 2 * SCALAR_BYTES)
