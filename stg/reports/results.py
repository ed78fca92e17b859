"""A summary as the figures that `report`, `collective` and `compare` give. Times are in microseconds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stg.errors import listing
from stg.reports import advice
from stg.reports.events import COMMUNICATING, CallKey, CallTotals
from stg.reports.summary import Row, Summary, Totals
from stg.reports.traffic import bandwidth_bytes, summed, tier_loads

Metric = Literal["time", "throughput", "memory"]
KERNELS = ("kernel", "communication")
WORK = (*KERNELS, "cpu", "cpu communication")
PRODUCTS = ("gemm", "matmul", "attention", "conv", "scan")
MAX_MEMORY_POINTS = 2000


@dataclass(frozen=True)
class Report:
    """Counts and times of kernels are summed over the ranks."""

    name: str
    origin: str
    device: str
    duration_us: float
    steps: int
    gpu_utilisation: float | None  # the share of the time in which the average GPU runs anything
    kernel_count: int
    kernel_time_us: float
    comm_kernel_count: int
    comm_kernel_time_us: float
    ranks: tuple[Row, ...]
    top_kernels: tuple[Row, ...]
    kernel_classes: tuple[Row, ...]
    memory_transfers: tuple[Row, ...]
    launch_overhead: Row | None
    critical_path: Row
    pipeline_bubble: float | None
    peak_memory_bytes: int | None
    memory_over_time: tuple[Row, ...]
    recommendations: tuple[Row, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Collectives:
    """Counts, bytes and times are summed over the ranks. Bytes are those of each rank's input."""

    name: str
    origin: str
    ranks: int
    duration_us: float
    collectives: tuple[Row, ...]
    sizes: tuple[Row, ...]
    traffic: tuple[tuple[int, int, int], ...]  # source, target and bytes
    tiers: tuple[Row, ...]
    recommendations: tuple[Row, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    metric: Metric
    traces: tuple[Row, ...]
    changes: tuple[Row, ...]
    regressed: bool
    warnings: tuple[str, ...]


def _kernel_rows(summary: Summary, key: str) -> list[Row]:
    groups = summary.by(key, WORK)
    classes = {getattr(activity, key): activity.op_class for activity in summary.totals}
    whole_ns = max(sum(totals.time_ns for _, totals in groups), 1)

    def rate(name: str, totals: Totals) -> float | None:
        return totals.flops / totals.flops_ns * 1e9 if totals.flops_ns and classes[name] in PRODUCTS else None

    return [
        {"name": name, "class": classes[name], "count": totals.count, "time_us": totals.time_ns / 1e3}
        | {"share": totals.time_ns / whole_ns, "flops_per_s": rate(name, totals)}
        for name, totals in groups
    ]


def _critical_path(summary: Summary, top: int) -> Row:
    path = summary.facts.critical_path
    by_class: Counter[str] = Counter()
    by_name: Counter[tuple[str, str]] = Counter()
    for _, name, op_class, time_ns in path:
        by_class[op_class] += time_ns
        by_name[name, op_class] += time_ns
    return {
        "time_us": by_class.total() / 1e3,
        "nodes": len(path),
        "ranks": sorted({rank for rank, *_ in path}),
        "classes": [{"class": name, "time_us": time_ns / 1e3} for name, time_ns in by_class.most_common() if time_ns],
        "top": [
            {"name": name, "class": of, "time_us": time_ns / 1e3} for (name, of), time_ns in by_name.most_common(top)
        ],
    }


def thinned(points: Sequence[tuple[int, int]], most: int) -> list[tuple[int, int]]:
    """The lowest and the highest of each stretch, so that no peak is lost."""
    stride = -(-2 * len(points) // most)
    stretches = (points[start : start + stride] for start in range(0, len(points), stride))
    return [
        point for own in stretches for point in sorted({min(own, key=lambda p: p[1]), max(own, key=lambda p: p[1])})
    ]


def report_of(summary: Summary, top: int) -> Report:
    facts, roles = summary.facts, dict(summary.by("role", (*KERNELS, *COMMUNICATING)))
    compute, comm = (roles.get(role, Totals()) for role in KERNELS)
    launches = summary.launches and {
        key: sum(one[key] for one in summary.launches) / len(summary.launches) for key in summary.launches[0]
    }
    transfers = [
        {"name": name, "count": totals.count, "bytes": totals.size_bytes or None, "time_us": totals.time_ns / 1e3}
        for name, totals in summary.by("name", ("copy", "memset"))
    ]
    fullest = summary.fullest
    duration_us = summary.mean_us("duration_us")
    return Report(
        name=facts.name,
        origin=facts.origin,
        device=facts.device_name,
        duration_us=summary.duration_us,
        steps=facts.steps,
        gpu_utilisation=1 - summary.mean_us("idle_us") / duration_us
        if roles.keys() & KERNELS and duration_us
        else None,
        kernel_count=compute.count + comm.count,
        kernel_time_us=(compute.time_ns + comm.time_ns) / 1e3,
        comm_kernel_count=comm.count,
        comm_kernel_time_us=comm.time_ns / 1e3,
        ranks=tuple(summary.ranks),
        top_kernels=tuple(_kernel_rows(summary, "name")[:top]),
        kernel_classes=tuple(_kernel_rows(summary, "op_class")),
        memory_transfers=tuple(transfers),
        launch_overhead=launches or None,
        critical_path=_critical_path(summary, top),
        pipeline_bubble=summary.bubble,
        peak_memory_bytes=facts.peak_memory_bytes,
        memory_over_time=tuple(
            {"time_us": at / 1e3, "bytes": size}
            for at, size in (thinned(fullest, MAX_MEMORY_POINTS) if fullest else ())
        ),
        recommendations=advice.for_report(summary, launches or {}, _collective_rows(summary.facts.calls)),
        warnings=tuple(facts.warnings),
    )


def _collective_rows(calls: dict[CallKey, CallTotals]) -> list[Row]:
    groups: dict[tuple[str, str], list[tuple[CallKey, CallTotals]]] = defaultdict(list)
    for key, totals in calls.items():
        groups[key.operation, key.group].append((key, totals))
    whole_ns, rows = max(sum(totals.time_ns for totals in calls.values()), 1), []
    for (operation, group), own in groups.items():
        sized = [(key, totals) for key, totals in own if key.size_bytes is not None]
        waits_ns = [totals.waiting_ns for _, totals in own if totals.waiting_ns is not None]
        time_ns, blame = sum(totals.time_ns for _, totals in own), sum((t.blame_ns for _, t in own), Counter[int]())
        waits_by_rank = sum((totals.waits_ns for _, totals in own), Counter[int]())
        moving_ns = sum(totals.moving_ns for _, totals in sized)
        moved = [
            [part * t.count for part in bandwidth_bytes(operation, k.size_bytes or 0, k.members)]
            for k, t in sized
            if k.members
        ]
        # A receive may be posted after its message has come, and then its time says nothing of the link.
        algorithm, bus = (
            (sum(column) / moving_ns * 1e9 for column in zip(*moved, strict=True))
            if moved and moving_ns and operation != "recv"
            else (None, None)
        )
        rows.append(
            {
                "operation": operation,
                "group": group,
                "count": sum(totals.count for _, totals in own),
                "bytes": sum((key.size_bytes or 0) * totals.count for key, totals in sized) if sized else None,
                "time_us": time_ns / 1e3,
                "share": time_ns / whole_ns,
                "unknown_size_count": sum(totals.count for key, totals in own if key.size_bytes is None),
                "waiting_us": sum(waits_ns) / 1e3 if waits_ns else None,
                "transfer_us": (time_ns - sum(waits_ns)) / 1e3 if waits_ns else None,
                "longest_wait_us": max(waits_by_rank.values(), default=0) / 1e3 if waits_ns else None,
                "slowest_rank": next((rank for rank, _ in blame.most_common(1)), None),
                "algorithm_bytes_per_s": algorithm,
                "bus_bytes_per_s": bus,
            }
        )
    return sorted(rows, key=lambda row: -row["time_us"])


def collectives_of(summary: Summary, operation: str | None) -> Collectives:
    facts = summary.facts
    calls = {key: totals for key, totals in facts.calls.items() if operation in (None, key.operation)}
    bins: dict[int, Row] = {}
    for key, totals in calls.items():
        if key.size_bytes is not None:
            limit = 4 ** -(-max(key.size_bytes - 1, 0).bit_length() // 2)
            row = bins.setdefault(limit, {"up_to_bytes": limit, "count": 0, "time_us": 0.0})
            row["count"], row["time_us"] = row["count"] + totals.count, row["time_us"] + totals.time_ns / 1e3
    flows = summed([flow for name, flow in facts.traffic if operation in (None, name)])
    rows, sizes = _collective_rows(calls), [bins[limit] for limit in sorted(bins)]
    tiers = tier_loads(flows, facts.placement) if facts.placement and len(flows[0]) else []
    return Collectives(
        name=facts.name,
        origin=facts.origin,
        ranks=len(summary.ranks),
        duration_us=summary.duration_us,
        collectives=tuple(rows),
        sizes=tuple(sizes),
        traffic=tuple(zip(*(column.tolist() for column in flows), strict=True)),
        tiers=tuple(tiers),
        recommendations=advice.for_collectives(summary, rows, calls),
        warnings=tuple(facts.warnings),
    )


def comparison_of(summaries: Sequence[Summary], metric: Metric, fail_over: float | None, top: int) -> Comparison:
    """All figures are for one step of the average rank, so that captures of different lengths compare."""
    traces: list[Row] = []
    warnings = [f"{one.facts.name}: {warning}" for one in summaries for warning in one.facts.warnings]
    # N steps have N - 1 pauses between them, which would make a longer capture of the same run look slower.
    uneven = len({one.facts.steps for one in summaries}) > 1
    if uneven and any(one.facts.steps > 1 and one.facts.between_steps_ns != 0 for one in summaries):
        kept = [one.facts.name for one in summaries if one.facts.steps > 1 and one.facts.between_steps_ns is None]
        warnings.append(
            "the traces hold different numbers of steps, so the pauses between steps are left out"
            + f", except in {listing(kept, 'and')}, which marks none" * bool(kept)
        )
    for summary in summaries:
        facts, pauses_us = summary.facts, (summary.facts.between_steps_ns or 0) / 1e3 * uneven
        time_us = (summary.duration_us - pauses_us) / facts.steps
        row = {"name": facts.name, "origin": facts.origin, "ranks": len(summary.ranks), "steps": facts.steps}
        row |= {key: summary.mean_us(key) / facts.steps for key in ("compute_us", "exposed_comm_us", "exposed_copy_us")}
        row["idle_us"] = max(summary.mean_us("idle_us") - pauses_us, 0) / facts.steps
        throughput = facts.tokens / time_us * 1e6 if facts.tokens and time_us else None
        values = {"time": time_us or None, "throughput": throughput, "memory": facts.peak_memory_bytes}
        value, base = values[metric], traces[0]["value"] if traces else values[metric]
        ratio = value / base if value and base else None
        gain = ratio and (ratio if metric == "throughput" else 1 / ratio)
        figures = {"time_us": time_us, "tokens_per_s": throughput, "peak_memory_bytes": facts.peak_memory_bytes}
        traces.append(row | figures | {"value": value, "speedup": gain, "change": None if ratio is None else ratio - 1})
    worse = (-row["change"] if metric == "throughput" else row["change"] for row in traces if row["change"] is not None)
    return Comparison(
        metric,
        tuple(traces),
        tuple(
            row
            for number in range(1, len(summaries))
            for row in _changes(summaries[0], summaries[number], number)[:top]
        ),
        fail_over is not None and any(100 * share > fail_over + 1e-9 for share in worse),
        tuple(warnings),
    )


def _changes(first: Summary, other: Summary, number: int) -> list[Row]:
    def times_us(summary: Summary, key: str) -> dict[str, float]:
        per = 1e3 * len(summary.ranks) * summary.facts.steps
        return {name: totals.time_ns / per for name, totals in summary.by(key, (*WORK, "copy", "memset"))}

    shared = times_us(first, "name").keys() & times_us(other, "name").keys()
    by_class = first.facts.synthetic != other.facts.synthetic or not shared
    before, after = (times_us(summary, "op_class" if by_class else "name") for summary in (first, other))
    rows = [
        {"trace": number, "by": "class" if by_class else "kernel", "name": name}
        | {
            "first_us": before.get(name, 0.0),
            "time_us": after.get(name, 0.0),
            "change_us": after.get(name, 0.0) - before.get(name, 0.0),
        }
        for name in before | after
    ]
    return sorted((row for row in rows if row["change_us"] or by_class), key=lambda row: -abs(float(row["change_us"])))
