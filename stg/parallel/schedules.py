"""Pipeline schedules: which rank holds each stage, and the order in which it runs its passes."""

import re
from collections import deque
from itertools import islice
from typing import Literal, NamedTuple

ScheduleName = Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev"]
# `inputs` and `weights` are the two halves of `backward`, which some schedules run apart.
PassKind = Literal["forward", "backward", "inputs", "weights"]

V_SHAPED = ("zbv", "dualpipev")
SPLIT_BACKWARD = ("zero-bubble", *V_SHAPED)


class Pass(NamedTuple):
    stage: int
    microbatch: int
    kind: PassKind


# Passes that receive before any of them starts, and send when all have ended.
Turn = tuple[Pass, ...]


def rank_of_stage(name: ScheduleName, stage: int, pp: int) -> int:
    """Stages go round the ranks, or in a V: down them and back up."""
    return min(stage, 2 * pp - 1 - stage) if name in V_SHAPED else stage % pp


def schedule(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int) -> list[Pass]:
    return [one for turn in turns(name, rank, pp, vpp, microbatches) for one in turn]


def turns(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int, paired: bool = False) -> list[Turn]:
    """`paired` fuses the forward and backward passes of an interleaved schedule, as DualPipeV's always are."""
    if name in V_SHAPED:
        return (_zbv if name == "zbv" else _dualpipev)(rank, pp, microbatches)
    # One more forward pass ahead, so that no backward pass is paired with its own.
    alternating = _alternating(name, rank, pp, vpp, microbatches, lead=int(paired))
    if paired:
        return alternating
    passes = [one for turn in alternating for one in turn]
    return [(one,) for one in (_with_deferred_weights(passes, rank) if name == "zero-bubble" else passes)]


def _alternating(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int, lead: int) -> list[Turn]:
    """Some forward passes, then one forward and one backward in turn, then the rest."""
    # Interleaving takes `pp` microbatches through one chunk before it moves to the next chunk.
    work = [
        (chunk, microbatch)
        for first in range(0, microbatches, pp)
        for chunk in range(vpp)
        for microbatch in range(first, min(first + pp, microbatches))
    ]
    forwards = [Pass(chunk * pp + rank, microbatch, "forward") for chunk, microbatch in work]
    backwards = [Pass((vpp - 1 - chunk) * pp + rank, microbatch, "backward") for chunk, microbatch in work]
    later_ranks = pp - rank - 1
    warmup = {"gpipe": len(work), "interleaved": 2 * later_ranks + (vpp - 1) * pp}.get(name, later_ranks)
    warmup = min(warmup + lead, len(work))
    steady = zip(forwards[warmup:], backwards, strict=False)
    return [*zip(forwards[:warmup]), *steady, *zip(backwards[len(work) - warmup :])]


def _with_deferred_weights(passes: list[Pass], rank: int) -> list[Pass]:
    """ZB-H1 of Qi et al. 2024: rank r keeps r weight passes in hand, and fills the pipeline's drain with them."""
    ordered: list[Pass] = []
    deferred: deque[Pass] = deque()
    for one in passes:
        if one.kind == "forward":
            ordered.append(one)
            continue
        ordered.append(one._replace(kind="inputs"))
        deferred.append(one._replace(kind="weights"))
        if len(deferred) > rank:
            ordered.append(deferred.popleft())
    return [*ordered, *deferred]


def _spelled(program: str, rank: int, pp: int, microbatches: int) -> list[Turn]:
    """F, B and I are forward, backward and inputs, on the way down in lower case and back up in capitals.

    W runs the oldest weight pass in hand, and V the oldest of the stage that ran last. A stage's weight passes stay
    in order, since its gradients are reduced with the last. + fuses two passes.
    """
    passes: list[Pass] = []
    counts = dict.fromkeys("fFbB", 0)
    deferred: deque[Pass] = deque()
    for letter in program.replace("+", ""):
        if letter in "WV":
            passes.append(next(one for one in deferred if letter == "W" or one.stage == passes[-1].stage))
            deferred.remove(passes[-1])
            continue
        stage, counter = rank if letter.islower() else 2 * pp - 1 - rank, {"i": "b", "I": "B"}.get(letter, letter)
        kind: PassKind = "forward" if letter in "fF" else "backward" if letter in "bB" else "inputs"
        passes.append(Pass(stage, counts[counter], kind))
        counts[counter] += 1
        if kind == "inputs":
            deferred.append(passes[-1]._replace(kind="weights"))
    ordered = iter(passes)
    grouped = [tuple(islice(ordered, 1 + ("+" in word))) for word in re.findall(r".\+.|.", program)]
    return [turn for turn in (*grouped, *((one,) for one in deferred)) if turn[0].microbatch < microbatches]


def _zbv(rank: int, pp: int, microbatches: int) -> list[Turn]:
    """ZB-V of Qi et al. 2024. Too few microbatches run as 2 pp - 1 would, without the surplus."""
    count, later = max(microbatches, 2 * pp - 1), pp - rank
    down = 2 * later - 1 + rank
    program = "f" * (2 * later - 1) + "Ff" * rank + "FIV" * later
    program += "fiVFIV" * (count - down) + "iVFIV" * (down - pp)
    return _spelled(program + "iI" * rank + "iV" * later, rank, pp, microbatches)


def _dualpipev(rank: int, pp: int, microbatches: int) -> list[Turn]:
    """DeepSeek's DualPipe, cut in half. It needs 2 pp microbatches."""
    later, so_far = pp - rank - 1, rank + 1
    steady = "f+BF+b" * (microbatches - 2 * pp + so_far)
    if not later:
        steady = steady.replace("+", "", 1)  # the rank at the turn sends its first gradient without delay
    program = "f" * 2 * later + "fF" * so_far + "IWF" * later + steady + "BF+b" * later
    draining = "Bb" * so_far  # the second half of these defer their weights
    program += draining[:so_far] + draining[so_far:].replace("B", "I").replace("b", "i")
    return _spelled(program + "Wi" * later, rank, pp, microbatches)
