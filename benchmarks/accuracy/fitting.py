"""The few constants that only whole runs can show, fitted with and without each source."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
from constants import Constant
from runs import Run
from scipy.optimize import least_squares

FRAMEWORKS = ("megatron", "megatron-2022", "torchtitan", "fsdp")
EVERY_FRAMEWORK = dict.fromkeys(FRAMEWORKS, 1.0)
# How far a run of each grade may lie from the truth, as a logarithm.
NOISE = {"A": 0.04, "B": 0.12}
STEP = 0.1  # of a logarithm, for slopes
ROUNDS = 3


CLOCK = "topology.device.sustained_clock"
# All devices' clocks lie near one level, which may lie this far from their prior.
CLOCK_LEVEL_SPREAD = 0.2


def _each(key: str, prior: float, spread: float, *presets: str) -> list[Constant]:
    return [Constant(key, {preset: 1.0}, prior, spread) for preset in presets]


CONSTANTS = [
    *_each(CLOCK, 0.85, 0.08, "dgx-a100", "dgx-b200", "nvl72", "gb300-nvl72", "mi300x"),
    Constant(CLOCK, {"dgx-h100": 1.0, "dgx-h200": 1.0}, 0.85, 0.08),
    # Under a cap of 500 W in place of 700, the clock falls by between the cube root of the ratio and the ratio.
    *_each(CLOCK, 0.85 * (500 / 700) ** (2 / 3), 0.08, "h100-96gb"),
    *_each("framework.gemm_factor", 1.0, 0.1, "fsdp"),
    *_each("framework.attention_factor", 1.0, 0.2, *FRAMEWORKS),
    Constant("framework.streaming_factor", EVERY_FRAMEWORK, 1.3, 0.25),
    Constant("framework.cast_factor", EVERY_FRAMEWORK, 1.3, 0.5),
    Constant("framework.overlap_cost", EVERY_FRAMEWORK, 0.25, 0.7),
    Constant("framework.expert_factor", EVERY_FRAMEWORK, 1.2, 0.3),
]
SLACK = Constant("framework.allocator_slack", EVERY_FRAMEWORK)
# A constant that just one run could move would be bent to that run.
LEAST_RUNS = 2


def _applies(constant: Constant, run: Run) -> bool:
    return run.job[constant.key.partition(".")[0]] in constant.presets


def log_time(run: Run, logs: Sequence[float]) -> float:
    return math.log(run.estimate(values_of(logs)).step_time_s)


def values_of(logs: Sequence[float]) -> dict[Constant, float]:
    return {constant: math.exp(log) for constant, log in zip(CONSTANTS, logs, strict=True)}


def _slopes(run: Run, logs: Sequence[float]) -> list[float]:
    """A pipeline of fewer microbatches has much the same slopes, and is far quicker to estimate."""
    job = run.job
    replicas = job["gpus"] // (job["tp"] * job["cp"] * job["pp"]) * job["micro_batch"]
    short = replace(
        run,
        job=job | {"global_batch": min(job["global_batch"], max(job["pp"], 32) // job["pp"] * job["pp"] * replicas)},
    )
    base, moves = log_time(short, logs), STEP * np.eye(len(logs))
    return [
        (log_time(short, logs + move) - base) / STEP if _applies(constant, run) else 0.0
        for constant, move in zip(CONSTANTS, moves, strict=True)
    ]


def _solve(runs: Sequence[Run], errors: Any, slopes: Any, around: Any) -> Any:
    moved = (np.abs(slopes) > 1e-3).sum(axis=0) >= LEAST_RUNS
    noise = np.array([NOISE[run.grade] for run in runs])
    priors, spreads = np.log([c.prior for c in CONSTANTS]), np.array([c.spread for c in CONSTANTS])
    clocks = np.array([constant.key == CLOCK for constant in CONSTANTS])
    # A run that is alone with its device says nothing of the other constants either.
    usable = ~(np.abs(slopes[:, ~moved]) > 0.3).any(axis=1)

    def residuals(logs: Any) -> Any:
        misses = ((errors + slopes @ (logs - around)) / noise)[usable]
        level = (logs - priors)[clocks].mean()
        apart = (logs - priors - level * clocks) / spreads
        # The root makes large misses count by their size rather than its square.
        robust = np.sign(misses) * np.sqrt(2 * (np.hypot(1, misses) - 1))
        return np.concatenate([robust, apart * np.where(moved, 1, 100), [level / CLOCK_LEVEL_SPREAD]])

    return least_squares(residuals, around).x


def _errors(pool: Executor, runs: Sequence[Run], logs: Any) -> Any:
    return np.array(list(pool.map(log_time, runs, [logs] * len(runs)))) - np.log([run.step_time_s for run in runs])


def fit_runs(pool: Executor, runs: Sequence[Run]) -> tuple[Any, dict[str, Any]]:
    """The logarithms of the constants: from all the runs, and without each source.

    A run's time is close to a product of powers of the constants, so each round solves a linear problem.
    """
    logs = np.log([constant.prior for constant in CONSTANTS])
    for turn in range(ROUNDS):
        if turn < 2:
            slopes = np.array(list(pool.map(_slopes, runs, [logs] * len(runs))))
        errors, around = _errors(pool, runs, logs), logs
        logs = _solve(runs, errors, slopes, around)
    without = {}
    for source in dict.fromkeys(run.source for run in runs):
        kept = np.array([run.source != source for run in runs])
        without[source] = _solve([run for run in runs if run.source != source], errors[kept], slopes[kept], around)
    return logs, without


def fit_slack(runs: Sequence[Run], estimates: Sequence[Any]) -> float:
    """The median share of their activations that runs reserved beyond what stg says they allocated."""
    shares = []
    for run, estimate in zip(runs, estimates, strict=True):
        if run.memory_bytes and run.memory_is_reserved:
            parts = estimate.memory_bytes
            shares.append((run.memory_bytes - sum(parts.values()) + parts["slack"]) / parts["activations"])
    return max(float(np.median(shares)), 0.0) if shares else 0.0
