"""The settings files of ASTRA-sim's analytical backend, and the script that runs it."""

import json
from importlib.resources import files

from stg.hardware.placement import Placement
from stg.hardware.topology import Device
from stg.trace.trace import Trace

_SHAPES = {"switch": "Switch", "ring": "Ring", "mesh": "FullyConnected"}
# Without the roofline, `local-mem-bw` only adds time to each reducing step. The measured bandwidths in the
# network file include that work already, so it is set too high to count a second time.
_FREE_REDUCTION = 10**9


def groups_file(trace: Trace) -> str:
    lines = (f' "{number}": {group.members.tolist()}' for number, group in trace.groups.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def system_file(device: Device, roofline_dtype: str | None) -> str:
    # Any other algorithm, more chunks, or a list of several entries gives wrong times without a word.
    settings: dict[str, object] = {
        "scheduling-policy": "FIFO",
        "endpoint-delay": 10,
        "active-chunks-per-dimension": 1,
        "preferred-dataset-splits": 1,
        "collective-optimization": "localBWAware",
        "local-mem-bw": device.memory_bandwidth if roofline_dtype else _FREE_REDUCTION,
        "all-reduce-implementation": ["ring"],
        "all-gather-implementation": ["ring"],
        "reduce-scatter-implementation": ["ring"],
        "all-to-all-implementation": ["direct1"],
    }
    if roofline_dtype:
        settings |= {"roofline-enabled": 1, "peak-perf": getattr(device.tflops, roofline_dtype)}
    return json.dumps(settings, indent=1) + "\n"


def network_file(placement: Placement) -> str:
    dimensions = placement.dimensions
    # A message crosses two of ASTRA-sim's links on a switch, so each gets half of the latency.
    latencies = [d.tier.latency * (500 if d.tier.kind == "switch" else 1000) for d in dimensions]
    return (
        "# For AstraSim_Analytical_Congestion_Unaware.\n"
        "# Bandwidth is what a GPU achieves, in 2^30 bytes a second. Latency is in nanoseconds a link.\n"
        f"topology: [{', '.join(_SHAPES[d.tier.kind] for d in dimensions)}]\n"
        f"npus_count: {[d.size for d in dimensions]}\n"
        f"bandwidth: [{', '.join(_decimal(d.bytes_per_ns * 1e9 / 2**30) for d in dimensions)}]\n"
        f"latency: [{', '.join(map(_decimal, latencies))}]\n"
    )


def _decimal(value: float) -> str:
    """With no exponent, which some YAML readers take for text."""
    return f"{value:.{6 if value >= 1 else 18}f}".rstrip("0").rstrip(".")


def remote_memory_file() -> str:
    return json.dumps({"memory-type": "NO_MEMORY_EXPANSION"}) + "\n"


def run_script(ranks: int) -> str:
    """Only a number goes into the script, so no name from a user's file can reach the shell."""
    return files("stg.astra").joinpath("run.sh").read_text(encoding="utf-8").replace("@RANKS@", str(ranks))
