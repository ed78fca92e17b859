"""Forward ops copied into the backward pass. They are copied before sharding, so their collectives recur."""

from dataclasses import replace
from typing import Literal

from stg.model.graph import Backward, Block, Op, Tensor
from stg.model.ops import KINDS

Recompute = Literal["none", "selective", "full"]


def with_recompute(block: Block, backward: Backward, mode: Recompute, selected: frozenset[str]) -> Backward:
    """`selected` names what `selective` covers: op classes such as `attention`, or steps of the spec."""
    chosen = [
        op
        for op in block.ops
        if mode == "full" or (mode == "selective" and {KINDS[op.kind].op_class, op.step} & selected)
    ]
    again = {tensor: replace(tensor, name=f"{tensor.name}'") for op in chosen for tensor in op.outputs}

    def renamed(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(again.get(tensor, tensor) for tensor in tensors)

    copies = [replace(op, inputs=renamed(op.inputs), outputs=renamed(op.outputs), direction="refwd") for op in chosen]
    readers = [replace(op, inputs=renamed(op.inputs)) for op in backward.ops]
    if mode == "full":
        return replace(backward, rerun=tuple(copies), ops=tuple(readers))
    # Each copy runs as late as it can, so that its results live briefly.
    pending = {tensor: op for op in copies for tensor in op.outputs}
    ops: list[Op] = []

    def add(op: Op) -> None:
        for tensor in op.inputs:
            if (maker := pending.get(tensor)) and maker not in ops:
                add(maker)
        ops.append(op)

    for op in readers:
        add(op)
    return replace(backward, ops=tuple(ops))
