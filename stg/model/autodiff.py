"""The backward pass of a block: one reverse walk over its forward ops."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from stg.model.graph import Backward, Block, Op, Role, Tensor
from stg.model.ops import KINDS


def differentiate(block: Block) -> Backward:
    return _Tape(block).run()


def _is_trained(tensor: Tensor) -> bool:
    return tensor.role is not Role.DATA and tensor.dtype != "int64"


class _Tape:
    def __init__(self, block: Block) -> None:
        self.block = block
        self.ops: list[Op] = []
        # The gradient terms that have reached each forward tensor, and how many were ever named.
        self.terms: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.named: dict[Tensor, int] = defaultdict(int)

    def run(self) -> Backward:
        block = self.block
        seed = None if block.is_loss else self.new_term(block.output)
        for op in reversed(block.ops):
            results = op.outputs if KINDS[op.kind].all_results else op.outputs[:1]
            gradients = tuple(filter(None, map(self.total, results)))  # none for the loss, whose own is a constant
            if not any(map(_is_trained, op.inputs)):
                continue
            if op.kind == "einsum":
                self.ops.extend(self.einsum_gradient(op, *gradients))
            elif op.kind == "add":
                self.ops.extend(self.add_gradient(op, *gradients))
            else:
                self.ops.extend(self.fused_gradient(op, gradients))
        parameters = {p: gradient for p in block.parameters if (gradient := self.total(p)) is not None}
        input_gradient = self.total(block.input) if block.input else None
        return Backward(tuple(self.ops), seed, input_gradient, parameters)

    def new_term(self, tensor: Tensor) -> Tensor:
        term = self.gradient_like(tensor)
        self.terms[tensor].append(term)
        return term

    def gradient_like(self, tensor: Tensor) -> Tensor:
        self.named[tensor] += 1
        suffix = f"#{self.named[tensor]}" if self.named[tensor] > 1 else ""
        role = Role.PARAMETER_GRADIENT if tensor.role is Role.PARAMETER else Role.ACTIVATION
        return replace(tensor, name=f"d({tensor.name}){suffix}", role=role)

    def total(self, tensor: Tensor) -> Tensor | None:
        terms = self.terms.pop(tensor, [])
        if len(terms) < 2:
            return terms[0] if terms else None
        total = self.gradient_like(tensor)
        self.ops.append(Op(f"{tensor.name}.accumulate", "add", tuple(terms), (total,), "bwd"))
        return total

    def einsum_gradient(self, op: Op, gradient: Tensor) -> Iterator[Op]:
        left, right = op.inputs
        # The input's gradient goes first, so that its reduction overlaps the weight's gradient.
        pairs = sorted([(left, right), (right, left)], key=lambda pair: pair[0].is_weight)
        for operand, other in (pair for pair in pairs if _is_trained(pair[0])):
            yield self.backward_op(op, "einsum", (gradient, other), [operand])

    def add_gradient(self, op: Op, gradient: Tensor) -> Iterator[Op]:
        for operand in filter(_is_trained, op.inputs):
            if set(operand.dims) == set(gradient.dims) and operand.role is not Role.PARAMETER:
                self.terms[operand].append(gradient)
            else:
                yield self.backward_op(op, "sum", (gradient,), [operand])

    def fused_gradient(self, op: Op, gradient: tuple[Tensor, ...]) -> Iterator[Op]:
        # A kernel gives the gradients of all its real operands, those of features too.
        operands = [tensor for tensor in op.inputs if tensor.dtype != "int64"]
        yield self.backward_op(op, f"{op.kind}_grad", (*gradient, *KINDS[op.kind].saves(op)), operands)

    def backward_op(self, op: Op, kind: str, inputs: tuple[Tensor, ...], operands: list[Tensor]) -> Op:
        weights = [operand.is_weight for operand in operands]
        return replace(
            op,
            kind=kind,
            inputs=inputs,
            outputs=tuple(self.new_term(operand) for operand in operands),
            direction="wgrad" if all(weights) else "bwd" if any(weights) else "dgrad",
        )
