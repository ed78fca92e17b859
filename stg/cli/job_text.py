"""The lines that describe a job, shared by the commands that take one."""

from typing import TYPE_CHECKING, Any

from stg.units import count_text, counted, memory_text, time_text

if TYPE_CHECKING:
    from stg import Estimate


def plan_text(job: dict[str, Any]) -> str:
    parts = [
        " x ".join(f"{degree} {job[degree]}" for degree in ("tp", "cp", "dp", "pp") if degree != "cp" or job["cp"] > 1)
    ]
    parts += [f"{degree} {job[degree]}" for degree in ("ep", "etp") if job[degree] > 1]
    parts += [f"routing skew {job['routing_skew']:g}"] * bool(job["routing_skew"])
    parts += [f"cp as {job['cp_mode']}"] * (job["cp"] > 1)
    if job["pp"] > 1 or job["schedule"] != "1f1b":
        parts.append(job["schedule"] + (f" with vpp {job['vpp']}" if job["vpp"] > 1 else ""))
    if job["sequence_parallel"]:
        parts.append("sequence parallel")
    parts.append(f"ZeRO {job['zero']}" + (f" in groups of {job['shard_group']}" if job["shard_group"] else ""))
    parts += [f"{job['recompute']} recompute"] * (job["recompute"] != "none")
    parts += ["optimizer offloaded"] * job["offload_optimizer"]
    return ", ".join([*parts, job["dtype"]])


def headline(estimate: "Estimate") -> str:
    job = estimate.job
    return (
        f"{job['model']} ({count_text(estimate.parameters)} parameters) "
        f"on {job['gpus']:,} x {estimate.device} ({job['topology']})"
    )


def summary_rows(estimate: "Estimate") -> list[tuple[str, str]]:
    job = estimate.job
    fit = "" if estimate.fits else ": it does not fit"
    band = " to ".join(time_text(end * 1e9) for end in estimate.step_time_range_s or ()) or "unknown"
    return [
        ("Plan", plan_text(job)),
        ("Why", estimate.plan_reason),
        (
            "Batch",
            f"{counted(job['global_batch'], 'sequence')} of {counted(job['seq_len'], 'token')}; each replica runs "
            f"{counted(estimate.microbatches, 'microbatch', 'microbatches')} of {job['micro_batch']}",
        ),
        ("Placement", estimate.placement),
        (
            "Step time",
            f"{time_text(estimate.step_time_s * 1e9)} estimated, {estimate.tokens_per_s_per_gpu:,.0f} tokens/s a GPU, "
            f"MFU {estimate.mfu:.1%}",
        ),
        ("Error", f"{band}: {estimate.range_basis}"),
        (
            "Memory",
            f"{memory_text(estimate.peak_memory_bytes)} of {memory_text(estimate.device_memory_bytes)} "
            f"on the fullest GPU{fit}",
        ),
    ]
