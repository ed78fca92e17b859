"""The fastest plan that fits, for a job that gives no degree.

Plans are taken in order of a quick lower bound on their step time, and estimated in full until the bound
passes the best found.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from stg.errors import InputError
from stg.model.rearrange import kv_heads_of
from stg.parallel.schedules import SPLIT_BACKWARD
from stg.synth.holdings import holdings_of
from stg.synth.job import DEGREES
from stg.synth.legality import expert_degrees, tensor_degrees
from stg.synth.links import message_work
from stg.synth.memory import memory_of
from stg.synth.pieces import Blocks, by_layer, lower_blocks
from stg.synth.prediction import Prediction
from stg.synth.request import Request
from stg.synth.setup import Setup, make_setup
from stg.synth.strategy import Strategy, stated_strategy
from stg.trace.template import Kind, ints
from stg.units import divisors, memory_text

# The estimate leaves out the CUDA context and the libraries' own buffers, and has its own error. Plans keep this free.
MEMORY_HEADROOM = 0.1
MAX_VPP = 8
MICRO_BATCHES = (1, 2, 4, 8)
# A plan that could gain less than this is not estimated: the gain is far inside the model's own error.
WORTHWHILE_GAIN = 0.005


@dataclass(frozen=True)
class Choice:
    prediction: Prediction
    considered: int | None  # None where the job gave the plan itself


def choose(request: Request) -> Choice:
    if any(getattr(request.job, degree) is not None for degree in DEGREES):
        return Choice(Prediction(make_setup(request, stated_strategy(request.job))), None)
    candidates = sorted(_candidates(request), key=lambda candidate: candidate.bound_ns)
    capacity = request.topology.device.memory_bytes
    for budget in (capacity * (1 - MEMORY_HEADROOM), capacity):
        best: Prediction | None = None
        for candidate in candidates:
            if best is not None and candidate.bound_ns > best.even_time.total_ns * (1 - WORTHWHILE_GAIN):
                break
            prediction = candidate.prediction
            if candidate.first_rank_bytes > budget or not prediction.fits_within(budget):
                continue
            if best is None or prediction.even_time.total_ns < best.even_time.total_ns:
                best = prediction
        if best is not None:
            return Choice(best, len(candidates))
    raise _nothing_fits(request, candidates)


@dataclass(frozen=True)
class _Candidate:
    prediction: Prediction
    bound_ns: int

    @cached_property
    def first_rank_bytes(self) -> int:
        """The first pipeline rank is usually the fullest, and rules most plans out at a fraction of the cost."""
        setup, blocks = self.prediction.setup, self.prediction.blocks
        return memory_of(setup, by_layer(blocks), holdings_of(setup, blocks, 0), 0, quick=True).peak_bytes


def _strategies(request: Request) -> Iterator[Strategy]:
    job, layers = request.job, len(request.model.layers)
    heads = kv_heads_of(request.model)
    for tp in (tp for tp in tensor_degrees(request) if not heads or tp <= request.model.dims[heads[0]]):
        sequence_parallel = request.seq_len % tp == 0 if job.sequence_parallel is None else job.sequence_parallel
        for micro_batch in [job.micro_batch] if job.micro_batch else MICRO_BATCHES:
            for pp in (n for n in divisors(job.gpus // tp) if n <= layers):
                for vpp in range(1, min(MAX_VPP, layers // pp) + 1 if pp > 1 else 2):
                    schedule = job.schedule or ("interleaved" if vpp > 1 else "1f1b")
                    dp = job.gpus // (tp * pp)
                    for ep in expert_degrees(request, pp):
                        yield Strategy(tp, pp, vpp, dp, sequence_parallel and tp > 1, schedule, micro_batch, ep=ep)


def _candidates(request: Request) -> list[_Candidate]:
    candidates, errors = [], []
    lowered: dict[object, Blocks] = {}
    for strategy in _strategies(request):
        try:
            setup = make_setup(request, strategy)
        except InputError as error:
            errors.append(error)
            continue
        # A layer's cost does not depend on the pipeline, nor on more of the placement than its own groups cover.
        placement, mesh = setup.placement, setup.mesh
        reach = max(mesh.size([axis]) * mesh.stride(axis) for axis in ("tp", "ep") if axis == "tp" or strategy.ep > 1)
        with_dp = bool(setup.model.bags) or setup.reduces_every_microbatch
        reach = mesh.ranks if with_dp else reach
        covered = zip(placement.dimensions, placement.strides, strict=True)
        links = tuple(dimension for dimension, stride in covered if stride < reach)
        key = (
            setup.model,
            strategy.tp,
            strategy.ep,
            strategy.micro_batch,
            setup.plan,
            reach,
            links,
            with_dp and strategy.pp,
        )
        if key not in lowered:
            lowered[key] = lower_blocks(setup)
        candidates.append(_Candidate(Prediction(setup, lowered[key]), _bound_ns(setup, lowered[key])))
    if not candidates:
        raise InputError(f"no plan is legal for this job. With data parallelism alone, {errors[0]}")
    return candidates


def _bound_ns(setup: Setup, blocks: Blocks) -> int:
    block_ns = {
        block: lowered.pieces["forward"].elapsed_ns + lowered.pieces["backward"].elapsed_ns
        for block, lowered in blocks.items()
    }
    stage_ns = [sum(block_ns[layer.block] for layer in stage) for stage in setup.stages]
    pp, microbatches = setup.strategy.pp, setup.microbatches
    if setup.strategy.schedule in SPLIT_BACKWARD or setup.pairs_passes:
        # Paired passes hide each other's traffic, so only the kernels are certain to take their time.
        stage_ns = [sum(blocks[layer.block].compute_ns for layer in stage) for stage in setup.stages]
        return microbatches * max(sum(stage_ns[stage] for stage in setup.stages_of(rank)) for rank in range(pp))
    # A rank runs all its passes, after the first microbatch reaches it and before the last has left it.
    fill_ns = list(accumulate(stage_ns, initial=0))
    bound_ns = max(fill_ns[rank] + microbatches * sum(stage_ns[rank::pp]) for rank in range(pp))
    if setup.strategy.schedule != "1f1b" or pp == 1:
        return bound_ns
    # Under 1F1B, work that goes from rank `near` to rank `far` and back lets one microbatch in for each rank between.
    sizes = (blocks[stage[-1].block].output_bytes for stage in setup.stages[:-1])
    links_ns = (message_work(setup, "", Kind.SEND, rank, rank + 1, size)[1] for rank, size in enumerate(sizes))
    reach_ns, fills_ns = 2 * np.cumsum([0, *links_ns]), ints(fill_ns)
    near, far = np.triu_indices(pp)
    warmup = pp - 1 - far
    trips, rest = np.divmod(microbatches - 1 - warmup, far - near + 1)
    trip_ns = fills_ns[far + 1] - fills_ns[near] + reach_ns[far] - reach_ns[near]
    paths_ns = fills_ns[near] + reach_ns[near] + (trips + 1) * trip_ns + (warmup + rest) * ints(stage_ns)[near]
    return int(paths_ns[trips >= 0].max(initial=bound_ns))


def _nothing_fits(request: Request, candidates: list[_Candidate]) -> InputError:
    lightest = sorted(candidates, key=lambda candidate: candidate.first_rank_bytes)[:8]
    closest = min((candidate.prediction for candidate in lightest), key=lambda p: p.memory.peak_bytes)
    strategy, device = closest.setup.strategy, request.topology.device
    degrees = f"--tp {strategy.tp} --pp {strategy.pp}" + "".join(
        f" --{name} {value}" for name, value in (("vpp", strategy.vpp), ("ep", strategy.ep)) if value > 1
    )
    return InputError(
        f"no plan fits {request.model.spec.name} on {request.job.gpus:,} x {device.name} with "
        f"{memory_text(device.memory_bytes)} each. The closest, {degrees}, needs "
        f"{memory_text(closest.memory.peak_bytes)}. Use more GPUs or a shorter --seq-len; try --recompute, --zero 3 "
        "or --cp; or give those degrees to go ahead all the same."
    )
