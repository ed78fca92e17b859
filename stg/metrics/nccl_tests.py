"""The logs of nccl-tests."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stg.captures.calls import operation_named
from stg.captures.dtypes import dtype_named, element_bytes
from stg.captures.files import content_of, text_of
from stg.errors import InputError

# What a launcher puts before each line, and the comment mark, which some tools strip.
_PREFIX = re.compile(r"^\s*(?:\d+:\s|\[[^\]]*\](?:<\w+>)?:)?\s*#?")
_HEADER = re.compile(r"\bsize\s+count\s+type\s.*\salgbw\s+busbw")
# Another rank's line, at the end of the header.
_INTRUDER = re.compile(r"(?<!\S)[\w.-]+:\d+:\d+ \[\d+\] NCCL (?!.*algbw).*")
_RANK = re.compile(r"Rank\s+(\d{1,6})\s.*?\bon\s+(\S+)\s+device\s+\d+\s*(?:\[.*?\])?\s*(.*)")
_ROW = re.compile(r"\s*(\d{1,18})\s+(\d{1,18})\s+([a-z]\w*)\s+(.*)")
_SECONDS_NS = {"us": 1e3, "ms": 1e6}

# By whether the rows have a reduction, a size that is cut among the ranks, and a root.
_POSSIBLE = {
    (True, False, False): ("all_reduce",),
    (True, False, True): ("reduce",),
    (False, True, False): ("all_gather", "all_to_all"),
    (False, True, True): ("gather", "scatter"),
    (False, False, True): ("broadcast",),
    (False, False, False): ("sendrecv",),
}


class Exchange(NamedTuple):
    operation: str
    gpus: int
    hosts: int | None
    whole_bytes: int
    time_ns: float  # out of place
    device: str


@dataclass
class _Test:
    name: str = ""
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    device: str = ""
    figures: int = 0  # the columns from the first time on
    unit_ns: float = 1e3
    rows: list[tuple[int, float, float, float]] = field(default_factory=list)  # bytes, time, and both bandwidths
    sums: bool = False
    has_root: bool = False
    is_cut: bool = False  # `size` is more than `count` elements


def is_nccl_log(head: bytes) -> bool:
    return bool(_HEADER.search(text_of(head)))


def read_nccl_log(path: Path) -> list[Exchange]:
    tests, failure = [_Test()], ""
    for line in (_PREFIX.sub("", line) for line in text_of(content_of(path)).splitlines()):
        started, rank = re.search(r"test starting: (\w+)", line), _RANK.search(line)
        if tests[-1].figures and (started or rank or "nThread" in line or _HEADER.search(line)):
            tests.append(_Test())
        test = tests[-1]
        if started:
            test.name = started[1]
        elif rank:
            test.hosts[int(rank[1])], test.device = rank[2], rank[3].strip()
        elif _HEADER.search(line):
            columns = _INTRUDER.sub("", line.replace("#wrong", "wrong ").replace("error", "error ")).split()
            test.figures = len(columns) - max(columns.index("algbw") - 1, 0)
        elif unit := re.search(r"\(elements\)\s+\((\w+)\)", line):
            test.unit_ns = _SECONDS_NS.get(unit[1], 1e3)
        elif test.figures and (row := _ROW.fullmatch(line)):
            _add_row(test, *row.groups())
        failure = failure or line.strip() * ("Test NCCL failure" in line or "Test CUDA failure" in line)
    if not any(test.rows for test in tests):
        raise InputError(f"{path} holds no measurement" + f", since the run failed: {failure[:200]}" * bool(failure))
    return [exchange for test in tests if test.rows for exchange in _exchanges(test, path)]


def _add_row(test: _Test, size: str, count: str, dtype: str, rest: str) -> None:
    """Counted from the right, since `redop` and `root` come and go."""
    words = rest.split()
    figures = words[-test.figures :][:3]
    if (
        len(words) >= test.figures
        and int(size)
        and all(re.fullmatch(r"\d+(\.\d+)?(e[+-]?\d+)?", word) for word in figures)
    ):
        time, algorithm, bus = map(float, figures)
        test.rows += [(int(size), time * test.unit_ns, algorithm, bus)] * (time > 0)
        test.sums |= words[0] in ("sum", "prod", "max", "min", "avg")
        test.has_root |= any(word.isdecimal() for word in words[: -test.figures])
        test.is_cut |= int(size) > int(count) * max(element_bytes(dtype_named(dtype)), 8 * (not dtype_named(dtype)))


def _operation(test: _Test, path: Path) -> str:
    """An old log does not name its collective. Its columns narrow that down, and beat the file's name."""
    if test.name:
        return known if (known := operation_named(test.name)) != "unknown" else test.name.removesuffix("_perf")
    possible = _POSSIBLE.get((test.sums, test.is_cut, test.has_root), ("reduce_scatter",))
    if (named := operation_named(path.name)) in possible:
        return named
    if "all_gather" in possible:
        raise InputError(f"{path} timed all_gather or all_to_all, and does not say which. Put that in its name.")
    return " or ".join(possible)


def _exchanges(test: _Test, path: Path) -> list[Exchange]:
    """A log that was cut may not list its ranks, but its bus bandwidth follows from their number."""
    _, _, algorithm, bus = max(test.rows, key=lambda row: row[2])
    ratio = bus / algorithm if algorithm else 1
    operation = _operation(test, path)
    share = ratio / (2 if operation == "all_reduce" else 1)
    gpus = max(test.hosts, default=-1) + 1
    if share < 1 and algorithm >= 20 and abs(share - (gpus - 1) / max(gpus, 1)) > 0.003:
        gpus = round(1 / (1 - share))
    hosts = len(set(test.hosts.values())) if len(test.hosts) == gpus else None
    return [Exchange(operation, gpus, hosts, size, time_ns, test.device) for size, time_ns, _, _ in test.rows]
