"""Pipeline schedules: which rank holds each stage, and the order in which it runs its passes."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, starmap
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
Slot = tuple[int, PassKind]  # a stage, and a kind of pass
Slots = tuple[Slot, ...]


def rank_of_stage(name: ScheduleName, stage: int, pp: int) -> int:
    """Stages go round the ranks, or in a V: down them and back up."""
    return min(stage, 2 * pp - 1 - stage) if name in V_SHAPED else stage % pp


def turns(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int, paired: bool = False) -> list[Turn]:
    """A stage takes the microbatches in order, forward and backward, and its weight passes as it deferred them."""
    numbers: dict[tuple[int, bool], Iterator[int]] = defaultdict(count)
    deferred: dict[int, deque[int]] = defaultdict(deque)

    def numbered(stage: int, kind: PassKind) -> Pass:
        microbatch = deferred[stage].popleft() if kind == "weights" else next(numbers[stage, kind == "forward"])
        if kind == "inputs":
            deferred[stage].append(microbatch)
        return Pass(stage, microbatch, kind)

    return [tuple(starmap(numbered, slots)) for slots in rhythm(name, rank, pp, vpp, microbatches, paired)]


def rhythm(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int, paired: bool) -> list[Slots]:
    """The turns, without their microbatches.

    `paired` fuses the forward and backward passes of an interleaved schedule, as DualPipeV's always are.
    """
    if name in V_SHAPED:
        return (_zbv if name == "zbv" else _dualpipev)(rank, pp, microbatches)
    # One more forward pass ahead, so that no backward pass is paired with its own.
    alternating = _alternating(name, rank, pp, vpp, microbatches, lead=int(paired))
    if paired:
        return alternating
    slots = chain.from_iterable(alternating)
    return list(zip(_with_deferred_weights(slots, rank) if name == "zero-bubble" else slots))


def _alternating(name: ScheduleName, rank: int, pp: int, vpp: int, microbatches: int, lead: int) -> list[Slots]:
    """Some forward passes, then one forward and one backward in turn, then the rest."""

    def in_rounds(chunks: Sequence[int], kind: PassKind) -> list[Slot]:
        """Interleaving takes `pp` microbatches through one chunk before it moves to the next chunk."""
        whole, rest = (
            list(chain.from_iterable([(chunk * pp + rank, kind)] * size for chunk in chunks))
            for size in (pp, microbatches % pp)
        )
        return whole * (microbatches // pp) + rest

    forwards, backwards = in_rounds(range(vpp), "forward"), in_rounds(range(vpp)[::-1], "backward")
    later_ranks, passes = pp - rank - 1, len(forwards)
    warmup = {"gpipe": passes, "interleaved": 2 * later_ranks + (vpp - 1) * pp}.get(name, later_ranks)
    warmup = min(warmup + lead, passes)
    steady = zip(forwards[warmup:], backwards, strict=False)
    return [*zip(forwards[:warmup]), *steady, *zip(backwards[passes - warmup :])]


def _with_deferred_weights(slots: Iterable[Slot], rank: int) -> list[Slot]:
    """ZB-H1 of Qi et al. 2024: rank r keeps r weight passes in hand, and fills the pipeline's drain with them."""
    inputs: Slot = (rank, "inputs")
    weights: Slot = (rank, "weights")
    ordered, in_hand = [], 0
    for slot in slots:
        if slot[1] == "forward":
            ordered.append(slot)
        elif in_hand < rank:
            ordered.append(inputs)
            in_hand += 1
        else:
            ordered += inputs, weights
    return ordered + [weights] * in_hand


def _spelled(program: str, rank: int, pp: int) -> list[Slots]:
    """F, B, I and V are forward, backward, inputs and weights, on the way down in lower case and back up in capitals.

    W runs the oldest weight pass in hand. + fuses two passes.
    """
    kinds: dict[str, PassKind] = {"f": "forward", "b": "backward", "i": "inputs", "v": "weights"}
    slots = {letter: (rank, kind) for letter, kind in kinds.items()}
    slots |= {letter.upper(): (2 * pp - 1 - rank, kind) for letter, kind in kinds.items()}
    words = re.findall(r".\+.|.", program) if "+" in program else list(program)
    if "W" in program:
        in_hand: deque[str] = deque()
        for position, word in enumerate(words):
            if word in "iI":
                in_hand.append("v" if word == "i" else "V")
            elif word == "W":
                words[position] = in_hand.popleft()
    meanings = {word: tuple(slots[letter] for letter in word.split("+")) for word in set(words)}
    return list(map(meanings.__getitem__, words))


def _zbv(rank: int, pp: int, microbatches: int) -> list[Slots]:
    """ZB-V of Qi et al. 2024. Too few microbatches run as 2 pp - 1 would, without the surplus."""
    enough, later = max(microbatches, 2 * pp - 1), pp - rank
    down = 2 * later - 1 + rank
    program = "f" * (2 * later - 1) + "Ff" * rank + "FIV" * later
    program += "fivFIV" * (enough - down) + "ivFIV" * (down - pp)
    # The weight passes still in hand end the step, oldest first.
    program += "iI" * rank + "iv" * later + ("vV" * rank + "v" * later).replace("v", "", later)
    for letter in "fivFIV":
        program = program[::-1].replace(letter, "", enough - microbatches)[::-1]
    return _spelled(program, rank, pp)


def _dualpipev(rank: int, pp: int, microbatches: int) -> list[Slots]:
    """DeepSeek's DualPipe, cut in half. It needs 2 pp microbatches."""
    later, so_far = pp - rank - 1, rank + 1
    steady = "f+BF+b" * (microbatches - 2 * pp + so_far)
    if not later:
        steady = steady.replace("+", "", 1)  # the rank at the turn sends its first gradient without delay
    program = "f" * 2 * later + "fF" * so_far + "IWF" * later + steady + "BF+b" * later
    draining = "Bb" * so_far  # the second half of these defer their weights
    program += draining[:so_far] + draining[so_far:].replace("B", "I").replace("b", "i")
    return _spelled(program + "Wi" * later + "W" * so_far, rank, pp)
