"""Pipeline schedules: the order in which each pipeline rank runs its passes."""

from typing import Literal, NamedTuple

ScheduleName = Literal["gpipe", "1f1b", "interleaved"]


class Pass(NamedTuple):
    """With `pp` ranks, stage s is on rank s % pp."""

    stage: int
    microbatch: int
    forward: bool


def schedule(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int) -> list[Pass]:
    """All three run some forward passes, then one forward and one backward in turn, then the rest."""
    # Interleaving takes `pp` microbatches through one chunk before it moves to the next chunk.
    work = [
        (chunk, microbatch)
        for first in range(0, microbatches, pp)
        for chunk in range(vpp)
        for microbatch in range(first, min(first + pp, microbatches))
    ]
    forwards = [Pass(chunk * pp + rank, microbatch, True) for chunk, microbatch in work]
    backwards = [Pass((vpp - 1 - chunk) * pp + rank, microbatch, False) for chunk, microbatch in work]
    later_ranks = pp - rank - 1
    warmup = {"gpipe": len(work), "1f1b": later_ranks, "interleaved": 2 * later_ranks + (vpp - 1) * pp}[name]
    warmup = min(warmup, len(work))
    passes = forwards[:warmup]
    for pair in zip(forwards[warmup:], backwards, strict=False):
        passes += pair
    return passes + backwards[len(work) - warmup :]
