"""Each schedule against its published idle time and memory, on equal stages with free messages."""

import itertools

import pytest

from stg.parallel.schedules import rank_of_stage, turns


def schedule(*plan):
    return [one for turn in turns(*plan) for one in turn]


# Of one stage; zero-bubble schedules are published for F = B = W.
COST = {"forward": 1, "backward": 2, "inputs": 1, "weights": 1}
CHUNKS = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zero-bubble": 1, "zbv": 2, "dualpipev": 2}


def result_of(one):
    return one.microbatch, one.stage, "inputs" if one.kind == "backward" else one.kind


def needs_of(one, stages):
    microbatch, stage, side = result_of(one)
    needs = {
        "forward": [(stage - 1, "forward")] * (stage > 0),
        "inputs": [(stage, "forward"), *[(stage + 1, "inputs")] * (stage + 1 < stages)],
        "weights": [(stage, "inputs")],
    }
    return [(microbatch, *need) for need in needs[side]]


def spans(name, pp, microbatches):
    """From each rank's first pass to the end of its last."""
    queues = [turns(name, rank, pp, CHUNKS[name], microbatches)[::-1] for rank in range(pp)]
    clocks, starts, done = [0] * pp, {}, {}
    while left := sum(map(len, queues)):
        for rank, queue in enumerate(queues):
            while queue:
                assert {rank_of_stage(name, one.stage, pp) for one in queue[-1]} == {rank}
                results = set(map(result_of, queue[-1]))
                needs = {need for one in queue[-1] for need in needs_of(one, pp * CHUNKS[name])} - results
                if not needs <= done.keys():
                    break
                start = max([clocks[rank], *(done[need] for need in needs)])
                starts.setdefault(rank, start)
                clocks[rank] = start + sum(COST[one.kind] for one in queue.pop())
                done |= dict.fromkeys(results, clocks[rank])
        assert sum(map(len, queues)) < left, "the schedule deadlocks"
    return [clock - starts[rank] for rank, clock in enumerate(clocks)]


def peak_live(name, pp, microbatches):
    """How many passes of one stage have their activations held at once, on the fullest rank."""
    change = {"forward": 1, "backward": -1, "inputs": 0, "weights": -1}
    ranks = (schedule(name, rank, pp, CHUNKS[name], microbatches) for rank in range(pp))
    return max(max(itertools.accumulate(change[one.kind] for one in passes)) for passes in ranks)


@pytest.mark.parametrize(("p", "m"), [(2, 4), (4, 8), (4, 16), (8, 32)])
@pytest.mark.parametrize("name", CHUNKS)
def test_idle_time_and_live_microbatches(name, p, m):
    idle, live = {
        "gpipe": (3 * (p - 1), m),  # Narayanan et al. 2021
        "1f1b": (3 * (p - 1), p),
        "interleaved": (3 * (p - 1), 2 * p + p - 1),
        "zero-bubble": (p - 1, p),  # Qi et al. 2024: (p - 1)(F + B - W)
        "zbv": (0, 2 * p),
        "dualpipev": (2 * (p - 1), 2 * p + 1),  # DeepSeek: (PP / 2 - 1)(F&B + B - 3W) and PP + 1, where PP = 2p
    }[name]
    assert max(spans(name, p, m)) - 3 * m * CHUNKS[name] == idle
    assert peak_live(name, p, m) == live


@pytest.mark.parametrize("name", CHUNKS)
def test_a_stage_completes_its_gradients_in_order(name):
    for rank in range(4):
        passes = [one for one in schedule(name, rank, 4, CHUNKS[name], 8) if one.kind in ("backward", "weights")]
        for stage in {one.stage for one in passes}:
            assert [one.microbatch for one in passes if one.stage == stage] == list(range(8))
