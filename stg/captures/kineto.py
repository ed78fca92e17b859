"""Kineto traces, which `torch.profiler` exports."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from stg.captures.dtypes import dtype_named
from stg.captures.files import decoded, read_json
from stg.captures.recording import Activity, ActivityKind, Arguments, Op, Recording, RuntimeCall, Tensor, Wait
from stg.errors import InputError

_ACTIVITIES: dict[str, ActivityKind] = {"kernel": "kernel", "gpu_memcpy": "copy", "memcpy": "copy"}
_ACTIVITIES |= {"gpu_memset": "memset", "memset": "memset"}
_RUNTIME = {"cuda_runtime", "cuda_driver", "runtime"}
_OPS = {"cpu_op", "operator", "user_annotation"}
_NO_STREAM = (None, -1, 2**32 - 1)
# Above this many microseconds, a float cannot tell nanoseconds apart.
_COARSE_US = 2.0**43


class _Event(Struct, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str = 0
    tid: int | str = 0
    ts: Raw = Raw(b"0")
    dur: float | None = None
    args: Raw = Raw(b"{}")


class _Ids(Struct, gc=False):
    correlation: int = -1
    external_id: int = field(default=0, name="External id")
    record_id: int = field(default=0, name="Record function id")
    device: int | None = None
    stream: int | str | None = None
    bytes: int = 0
    collective: str | None = field(default=None, name="Collective name")
    device_type: int = field(default=0, name="Device Type")
    allocated: int = field(default=0, name="Total Allocated")
    wait_on_stream: int | None = None
    event_record: int | None = field(default=None, name="wait_on_cuda_event_record_corr_id")


class _Group(Struct):
    pg_name: str | int = ""
    ranks: list[int] = []


class _Distributed(Struct):
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[_Group] | dict[str, _Group] = []


class _Device(Struct):
    id: int = 0
    name: str = ""


class _Trace(Struct, rename="camel"):
    trace_events: list[_Event] = []
    distributed_info: _Distributed | None = None
    device_properties: list[_Device] | None = None
    base_time_nanoseconds: int = 0


def read_kineto(path: Path) -> list[Recording]:
    """One for each GPU that the process used."""
    trace: _Trace | list[_Event] = read_json(path, _Trace | list[_Event])  # type: ignore[arg-type]
    trace = _Trace(trace) if isinstance(trace, list) else trace
    try:
        return _recordings(path, trace)
    except (ValueError, ArithmeticError) as cause:
        raise InputError(f"{path} has an event that is not as Kineto writes it: {cause}") from None


def _nanoseconds(raw: Raw) -> int:
    text = bytes(raw).strip(b'"')
    if text.isdigit():
        return int(text) * 1000
    return round(value * 1000) if (value := float(text)) < _COARSE_US else round(Decimal(text.decode()) * 1000)


def _recordings(path: Path, trace: _Trace) -> list[Recording]:
    read_ids: Callable[[Raw], _Ids | None] = msgspec.json.Decoder(_Ids | None, strict=False).decode
    ops, calls, waits, no_ids = [], [], {}, _Ids()
    by_device: dict[Hashable, list[Activity]] = defaultdict(list)
    processes: Counter[Hashable] = Counter()
    counters_only, peak_bytes = False, 0
    for event in trace.trace_events:
        category = (event.cat or "").lower()
        if event.name == "[memory]" and (ids := read_ids(event.args)) and ids.device_type:
            peak_bytes = max(peak_bytes, ids.allocated)
        if event.ph != "X" or category == "python_function":
            continue
        start_ns = _nanoseconds(event.ts) + trace.base_time_nanoseconds
        name, end_ns = event.name or "", start_ns + max(round((event.dur or 0) * 1000), 0)
        if not 0 <= start_ns <= end_ns < 2**63:
            raise ValueError(f"{name[:80]!r} is at {start_ns} ns")
        if category in _OPS:
            ids = read_ids(event.args) or no_ids
            arguments = partial(_arguments, event.args)
            ops.append(Op(name, event.tid, start_ns, end_ns, arguments, ids.record_id, ids.external_id))
            processes[event.pid] += 1
        elif category in _RUNTIME:
            calls.append(RuntimeCall(name, event.tid, start_ns, end_ns, (read_ids(event.args) or no_ids).correlation))
            processes[event.pid] += 1
        elif category in _ACTIVITIES:
            ids = read_ids(event.args) or no_ids
            stream = event.tid if ids.stream is None else ids.stream
            metadata = decoded(event.args) if ids.collective else None
            activity = Activity(
                name, _ACTIVITIES[category], stream, start_ns, end_ns, ids.correlation, ids.bytes, metadata
            )
            by_device[event.pid if ids.device is None else ids.device].append(activity)
        elif category == "cuda_sync":
            ids = read_ids(event.args) or no_ids
            known = (None if one in _NO_STREAM else one for one in (ids.stream, ids.wait_on_stream))
            waits[ids.correlation] = Wait(next(known), next(known), ids.event_record)
        counters_only |= category == "cuda_profiler_range"
    lost = ""
    if not by_device and (counters_only or any("Launch" in call.name for call in calls)):
        why = "CUPTI's counters replace kernel times" if counters_only else "the profiler lost the GPU's events"
        lost = f"{path} holds launches but no kernel, so no GPU work: {why}. Record it again without that."
    info = trace.distributed_info or _Distributed()
    listed = info.pg_config.values() if isinstance(info.pg_config, dict) else info.pg_config
    groups = {str(group.pg_name): tuple(group.ranks or range(min(info.world_size or 0, 2**20))) for group in listed}
    process = next((str(pid) for pid, _ in processes.most_common(1)), "")
    names = {device.id: device.name for device in trace.device_properties or ()}
    ops.sort(key=lambda op: (op.start_ns, -op.end_ns))
    calls.sort(key=lambda call: call.start_ns)
    # A rank that also touched another GPU, such as the first, is still one rank.
    if (info.world_size or 1) > 1 and len(by_device) > 1:
        busiest = max(by_device, key=lambda device: len(by_device[device]))
        for device in set(by_device) - {busiest}:
            for activity in by_device.pop(device):
                activity.stream = f"{activity.stream} of GPU {device}"
                by_device[busiest].append(activity)
    return [
        Recording(
            path,
            "kineto",
            info.rank if len(by_device) < 2 and (info.rank or 0) >= 0 else None,
            info.world_size if len(by_device) < 2 else None,
            int(process) if process.isdecimal() else None,
            names.get(device, next(iter(names.values()), "")) if isinstance(device, int) else "",
            groups,
            ops,
            calls,
            sorted(by_device[device], key=lambda activity: (activity.start_ns, activity.end_ns)),
            waits,
            peak_bytes,
            lost,
        )
        for device in sorted(by_device, key=lambda device: (len(str(device)), str(device))) or [None]
    ]


def _arguments(raw: Raw) -> Arguments:
    args = decoded(raw) or {}
    shapes, types, values = (args.get(key) or [] for key in ("Input Dims", "Input type", "Concrete Inputs"))
    shapes = shapes or args.get("Input dims") or []
    if not all(isinstance(column, list) for column in (shapes, types, values)):
        return Arguments([], [], args)
    values = values + [""] * (len(shapes) - len(values))
    return Arguments([_value(*entry) for entry in zip(shapes, types, values, strict=False)], [], args)


def _value(shape: Any, kind: Any, text: Any) -> Any:
    def tensor(dims: Any, dtype: str) -> Tensor | None:
        is_shape = isinstance(dims, list) and all(isinstance(size, int) and size >= 0 for size in dims)
        return Tensor(tuple(dims), dtype) if is_shape else None

    if dtype := dtype_named(str(kind)):
        return tensor(shape, dtype)
    if kind == "TensorList" and isinstance(shape, list):
        return [tensor(dims, "") for dims in shape]
    try:
        # A whole float is written with no digit after its point.
        return json.loads(re.sub(r"(?<=\d)\.(?!\d)", ".0", str(text).lower())) if text else None
    except (ValueError, RecursionError):
        return None
