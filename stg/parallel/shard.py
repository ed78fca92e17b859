"""A block as one rank runs it. Every collective here comes from a mismatch of layouts.

Each op is given its cuts by the plan alone. Four rules then give Megatron's counts:

- Consumers in one pass share a reshard.
- Terms of equal layout are added before they are reduced.
- A gathered value is not saved: backward gathers it again.
- Parameter gradients stay unreduced until the step ends.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from stg.collective import Collective
from stg.model.graph import Backward, Block, Op, Role, Tensor
from stg.model.ops import KINDS
from stg.parallel.layout import TENSOR_AXIS, Layout, Plan, route


@dataclass(frozen=True, eq=False)
class Value:
    """One copy of a tensor in a rank's memory."""

    tensor: Tensor
    layout: Layout


@dataclass(frozen=True, eq=False)
class Compute:
    op: Op
    layout: Layout
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Reshard:
    """With no collective, the result is a view of part of the source."""

    collective: Collective | None
    axis: str
    source: Value
    result: Value

    @property
    def inputs(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.result,)


Step = Compute | Reshard


@dataclass(frozen=True)
class Phase:
    """A block's forward or backward pass, with the values that come from and go to its neighbours."""

    steps: tuple[Step, ...]
    input: Value | None
    output: Value | None


@dataclass(frozen=True)
class ShardedBlock:
    forward: Phase
    backward: Phase
    parameters: Mapping[Tensor, Value]
    gradients: Mapping[Tensor, Value]  # their partial axes are the ones still to reduce over


def shard_block(block: Block, backward: Backward, plan: Plan) -> ShardedBlock:
    sharder = _Sharder(plan)
    parameters = {tensor: sharder.place(tensor) for tensor in block.parameters}
    forward = sharder.phase(block.ops, block.input, None if block.is_loss else block.output)
    sharder.forget_gathered()
    backward_phase = sharder.phase(backward.ops, backward.output_gradient, backward.input_gradient)
    gradients = {
        tensor: sharder.match_parameter(gradient, parameters[tensor].layout)
        for tensor, gradient in backward.parameter_gradients.items()
    }
    return ShardedBlock(forward, replace(backward_phase, steps=tuple(sharder.steps)), parameters, gradients)


class _Sharder:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps: list[Step] = []
        self.copies: dict[Tensor, list[Value]] = defaultdict(list)

    def place(self, tensor: Tensor) -> Value:
        """A value from outside the block has the layout that the plan gives its own dims."""
        self.copies[tensor].append(Value(tensor, self.plan.assign(tensor.dims)))
        return self.copies[tensor][-1]

    def phase(self, ops: tuple[Op, ...], incoming: Tensor | None, outgoing: Tensor | None) -> Phase:
        self.steps = []
        first = self.place(incoming) if incoming else None
        for op in ops:
            stages = KINDS[op.kind].stages
            for stage in stages(op) if stages else (op,):
                self.compute(self.add_like_terms(stage) if stage.kind == "add" else stage)
        last = self.fetch(outgoing, self.plan.assign(outgoing.dims)) if outgoing else None
        return Phase(tuple(self.steps), first, last)

    def forget_gathered(self) -> None:
        for step in self.steps:
            if isinstance(step, Reshard) and step.collective is Collective.ALL_GATHER:
                self.copies[step.result.tensor].remove(step.result)

    def produced(self, tensor: Tensor) -> Layout:
        return self.copies[tensor][0].layout

    def add_like_terms(self, op: Op) -> Op:
        alike: dict[tuple[frozenset[str], Layout], list[Tensor]] = defaultdict(list)
        for tensor in op.inputs:
            alike[frozenset(tensor.dims), self.produced(tensor)].append(tensor)
        terms: list[Tensor] = []
        for number, ((_, layout), tensors) in enumerate(alike.items()):
            if layout.partial and 1 < len(tensors) < len(op.inputs):
                subtotal = replace(op.outputs[0], name=f"{op.outputs[0].name}#part{number}", dims=tensors[0].dims)
                self.compute(replace(op, step=f"{op.step}.part{number}", inputs=tuple(tensors), outputs=(subtotal,)))
                tensors = [subtotal]
            terms += tensors
        return replace(op, inputs=tuple(terms))

    def compute(self, op: Op) -> None:
        dims = [dim for dim in op.dims if dim not in op.whole]
        barred = frozenset({TENSOR_AXIS} if op.replicated else ())
        # An op that is linear in some inputs can leave their reduction to whoever needs it.
        linear, unreduced = 0, frozenset[str]()
        if op.kind == "add":
            linear = len(op.inputs)
            unreduced = frozenset.intersection(*(self.produced(tensor).partial for tensor in op.inputs))
        elif op.direction == "wgrad" and op.inputs[0].is_weight:
            linear = 1
            unreduced = self.produced(op.inputs[0]).partial - {axis for axis, _ in self.plan.assign(dims, barred).cuts}
        layout = self.plan.assign(dims, barred | unreduced)
        inputs = tuple(self.fetch(t, layout.of(t, unreduced if n < linear else ())) for n, t in enumerate(op.inputs))
        outputs = []
        for tensor in op.outputs:
            partial = unreduced | {axis for axis, dim in layout.cuts if dim not in tensor.dims}
            reduction = KINDS[op.kind].reduction if partial else "sum"
            outputs.append(Value(tensor, replace(layout.of(tensor, partial), reduction=reduction)))
            self.copies[tensor].append(outputs[-1])
        self.steps.append(Compute(op, layout, inputs, tuple(outputs)))

    def fetch(self, tensor: Tensor, wanted: Layout) -> Value:
        if tensor.role is Role.DATA:
            return Value(tensor, wanted)  # the loader gives each rank the part that it needs

        def cost(value: Value) -> tuple[int, int, int]:
            moves = [collective for collective, _, _ in route(value.layout, wanted)]
            return sum(move is not None for move in moves), len(value.layout.partial), len(moves)

        usable = [value for value in self.copies[tensor] if wanted.partial <= value.layout.partial]
        value = min(usable, key=cost)
        for collective, axis, layout in route(value.layout, wanted):
            self.steps.append(Reshard(collective, axis, value, value := Value(tensor, layout)))
            self.copies[tensor].append(value)
        return value

    def match_parameter(self, gradient: Tensor, parameter: Layout) -> Value:
        """Cut a gradient as its parameter is cut, and leave it unreduced over every other axis."""
        partial = self.produced(gradient).partial - {axis for axis, _ in parameter.cuts}
        return self.fetch(gradient, Layout(parameter.cuts, partial))
