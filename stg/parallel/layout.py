"""Layouts, the plan that assigns them, and the collectives that lead from one to another.

`B/dp S M + tp` reads: B is cut over dp, S and M are whole, and the value is an unreduced sum over tp.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from stg.collective import Collective
from stg.model.graph import BATCH, SEQUENCE, Tensor

TENSOR_AXIS = "tp"


@dataclass(frozen=True)
class Layout:
    """`cuts` holds (mesh axis, dim). Where two axes cut one dim, the earlier makes the coarser cut."""

    cuts: tuple[tuple[str, str], ...] = ()
    partial: frozenset[str] = frozenset()
    reduction: str = "sum"

    def axes_of(self, dim: str) -> tuple[str, ...]:
        return tuple(axis for axis, cut in self.cuts if cut == dim)

    def of(self, tensor: Tensor, partial: Collection[str] = ()) -> "Layout":
        """The cuts that fall on `tensor`'s dims."""
        return Layout(tuple(cut for cut in self.cuts if cut[1] in tensor.dims), frozenset(partial))

    def spell(self, tensor: Tensor) -> str:
        dims = " ".join("/".join((dim, *self.axes_of(dim))) for dim in tensor.dims)
        sign = " + " if self.reduction == "sum" else f" {self.reduction} "
        return dims + "".join(sign + axis for axis in sorted(self.partial))


@dataclass(frozen=True)
class Plan:
    """For each dim, most important first, the mesh axes that it asks for."""

    wishes: tuple[tuple[str, tuple[str, ...]], ...]

    def assign(self, dims: Collection[str], barred: Collection[str] = ()) -> Layout:
        """A mesh axis goes to the first dim of the plan that is in `dims` and that asks for it."""
        cuts: dict[str, str] = {}
        for dim, axes in self.wishes:
            for axis in axes:
                if dim in dims and axis not in barred:
                    cuts.setdefault(axis, dim)
        return Layout(tuple(cuts.items()))


def make_plan(tensor_dims: Collection[str], tp: bool, dp: bool, sequence_parallel: bool) -> Plan:
    """An axis of one rank is left out, so it never gives a collective."""
    wishes: list[tuple[str, tuple[str, ...]]] = []
    if tp:
        wishes += [(str(dim), (TENSOR_AXIS,)) for dim in tensor_dims]
    if dp:
        wishes.append((BATCH, ("dp",)))
    if tp and sequence_parallel:
        wishes.append((SEQUENCE, (TENSOR_AXIS,)))
    return Plan(tuple(wishes))


def route(source: Layout, target: Layout) -> Iterator[tuple[Collective | None, str, Layout]]:
    """The moves from one layout to another, each as (collective, axis, layout after it).

    None is a rank keeping its own part of a whole value, which needs no message.
    """
    current, wanted = source, dict(target.cuts)
    for axis, dim in reversed(source.cuts):
        if axis not in wanted:
            current = replace(current, cuts=tuple(cut for cut in current.cuts if cut != (axis, dim)))
            yield Collective.ALL_GATHER, axis, current
    for axis, dim in target.cuts:
        held = dict(current.cuts)
        if held.get(axis) != dim:
            moved = Collective.ALL_TO_ALL if axis in held else None
            collective = Collective.REDUCE_SCATTER if axis in current.partial else moved
            held[axis] = dim
            cuts = tuple((name, held[name]) for name in wanted if name in held)
            current = _reduced(replace(current, cuts=cuts), axis)
            yield collective, axis, current
    for axis in sorted(current.partial - target.partial):
        current = _reduced(current, axis)
        yield Collective.ALL_REDUCE, axis, current


def _reduced(layout: Layout, axis: str) -> Layout:
    partial = layout.partial - {axis}
    return Layout(layout.cuts, partial, layout.reduction if partial else "sum")
