"""A pass's nodes as a template, with its kernels slowed by the traffic beside them and by the host."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from stg.parallel.steps import Value
from stg.synth.kernel_times import COMPUTE_STREAM
from stg.synth.pass_nodes import Node
from stg.synth.setup import Setup
from stg.trace.template import Template, Work, ints

_TIME_CLASSES = {"gemm": "gemm", "matmul": "gemm", "attention": "attention", "scan": "attention", "cast": "casts"}
KERNEL_TIMES = ("gemm", "attention", "memory_bound", "casts", "overlap_cost", "launch_gaps")


def time_pass(
    setup: Setup, nodes: Sequence[Node], background_ns: int, graphed: bool = False
) -> tuple[Template, Counter[str], int]:
    """The template, its kernels' time by what that goes to, and the time that it takes.

    `background_ns` is traffic that runs beside the pass without being part of it. A `graphed` pass is one launch.
    """
    framework = setup.request.framework
    works, durations, awaited = _dependencies(nodes)
    kernels = [n for n, work in enumerate(works) if work.stream == COMPUTE_STREAM]
    spent: Counter[str] = Counter()
    for n in kernels:
        spent[_TIME_CLASSES.get(works[n].op_class, "memory_bound")] += durations[n]
    ends_ns = _ends(durations, awaited)
    beside_ns = _beside_traffic(works, durations, ends_ns)
    background = min(background_ns / max(spent.total(), 1), 1.0)
    for n in kernels:
        lost_ns = round(framework.overlap_cost * min(beside_ns[n] + background * durations[n], durations[n]))
        durations[n] += lost_ns
        spent["overlap_cost"] += lost_ns
    # The host runs ahead, so it holds the GPU up only if a whole pass is launched slower than it runs.
    host_ns = framework.launch_interval * 1e3 * sum(node.launches for node in nodes) * (not graphed)
    gap_ns = max(round((host_ns - max(_ends(durations, awaited), default=0)) / max(len(kernels), 1)), 0)
    for n in kernels:
        durations[n] += gap_ns
        spent["launch_gaps"] += gap_ns
    zeros = np.zeros(len(works), np.int64)
    template = Template(tuple(works), ("",), np.arange(len(works)), zeros, ints(durations), zeros, zeros[:0], zeros[:0])
    edges = ints([(before, after) for after, befores in enumerate(awaited) for before in befores]).reshape(-1, 2)
    return template.with_edges(*edges.T), spent, max(_ends(durations, awaited), default=0)


def _dependencies(nodes: Sequence[Node]) -> tuple[list[Work], list[int], list[set[int]]]:
    """A node follows the last one of its stream, the last kernel, and whatever makes its inputs."""
    works: list[Work] = []
    awaited: list[set[int]] = []
    maker: dict[Value, int] = {}
    last_on: dict[str, int] = {}
    for work, _, inputs, outputs, _ in nodes:
        makers = {maker[value] for value in inputs if value in maker}
        number = max(makers, default=None)  # a slice has no node, so passes its source's on
        if work is not None:
            number = len(works)
            before = {last_on[stream] for stream in (work.stream, COMPUTE_STREAM) if stream in last_on}
            awaited.append(before | {other for other in makers if works[other].stream != COMPUTE_STREAM})
            last_on[work.stream] = number
            works.append(work)
        if number is not None:
            maker |= dict.fromkeys(outputs, number)
    return works, [node.duration_ns for node in nodes if node.work is not None], awaited


def _ends(durations: Sequence[int], awaited: Sequence[set[int]]) -> list[int]:
    ends_ns: list[int] = []
    for duration_ns, befores in zip(durations, awaited, strict=True):
        ends_ns.append(max([0, *(ends_ns[before] for before in befores)]) + duration_ns)
    return ends_ns


def _beside_traffic(works: Sequence[Work], durations: Sequence[int], ends_ns: Sequence[int]) -> list[float]:
    """For each node, how long it runs beside collectives and messages. Several at once each count."""
    ends = np.array(ends_ns, float)
    starts, talking = ends - durations, np.array([work.stream != COMPUTE_STREAM for work in works], bool)
    shared = np.minimum.outer(ends, ends[talking]) - np.maximum.outer(starts, starts[talking])
    return [float(total) for total in shared.clip(0).sum(axis=1)]
