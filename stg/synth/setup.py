"""A job with nothing left open, checked, and placed on its hardware."""

import math
from collections.abc import Collection
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from stg.errors import InputError, listing
from stg.hardware.placement import Placement, place
from stg.inputs.checked import to_document
from stg.model.graph import BATCH
from stg.model.model import Layer, Model, Parameter
from stg.parallel.layout import Layout, Plan, make_plan
from stg.parallel.mesh import Mesh
from stg.parallel.schedules import ScheduleName
from stg.parallel.stages import split_stages
from stg.synth.request import Request
from stg.units import ELEMENT_BYTES, divisors, round_up

MAX_PASSES = 1_000_000


@dataclass(frozen=True)
class Strategy:
    tp: int
    pp: int
    vpp: int
    dp: int
    sequence_parallel: bool
    schedule: ScheduleName
    micro_batch: int


@dataclass(frozen=True, eq=False)
class Setup:
    request: Request
    strategy: Strategy
    mesh: Mesh
    placement: Placement

    @property
    def model(self) -> Model:
        return self.request.model

    @property
    def microbatches(self) -> int:
        return self.request.global_batch // (self.strategy.dp * self.strategy.micro_batch)

    @cached_property
    def stages(self) -> list[tuple[Layer, ...]]:
        return split_stages(self.model, self.strategy.pp * self.strategy.vpp)

    @cached_property
    def tied_holders(self) -> dict[Parameter, dict[int, Parameter]]:
        """For each shared weight, the pipeline ranks that hold a copy, and the first layer on each to use it."""
        rank_of = {layer.name: n % self.strategy.pp for n, stage in enumerate(self.stages) for layer in stage}
        order = list(rank_of)
        holders: dict[Parameter, dict[int, Parameter]] = {}
        for user, owner in sorted(self.model.ties.items(), key=lambda tie: order.index(tie[0][0])):
            holders.setdefault(owner, {rank_of[owner[0]]: owner}).setdefault(rank_of[user[0]], user)
        return holders

    @cached_property
    def plan(self) -> Plan:
        strategy = self.strategy
        return make_plan(self.model.sharding.tensor, strategy.tp > 1, strategy.dp > 1, strategy.sequence_parallel)

    @cached_property
    def dims(self) -> dict[str, int]:
        """Global sizes for one microbatch on every data-parallel rank, with the vocabulary padded."""
        dims = dict(self.model.dims) | {BATCH: self.strategy.micro_batch * self.strategy.dp}
        if vocabulary := self.model.sharding.vocabulary:
            dims[vocabulary] = round_up(dims[vocabulary], self.request.framework.vocab_multiple * self.strategy.tp)
        return dims

    def local_size(self, dim: str, layout: Layout) -> int:
        return self.dims[dim] // self.mesh.size(layout.axes_of(dim))

    def local_elements(self, dims: Collection[str], layout: Layout) -> int:
        return math.prod(self.local_size(dim, layout) for dim in dims)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.request.job.dtype]

    @property
    def gradient_dtype(self) -> str:
        """Gradients are never narrower than the weights."""
        return "fp32" if self.request.job.dtype == "fp32" else self.request.framework.gradient_dtype

    def job_document(self) -> dict[str, Any]:
        """Every option with its value, which as a config file gives this job again."""
        request = self.request
        job = replace(
            request.job,
            **asdict(self.strategy),
            cp=1,
            ep=1,
            etp=1,
            seq_len=request.seq_len,
            global_batch=request.global_batch,
            gpus_per_domain=self.placement.gpus_per_domain,
        )
        return {key: value for key, value in to_document(job).items() if key != "schema_version"}


def stated_strategy(request: Request) -> Strategy:
    """For a job that gives a degree: the others are 1, and dp takes the rest."""
    job = request.job
    tp, pp, vpp = job.tp or 1, job.pp or 1, job.vpp or 1
    return Strategy(
        tp,
        pp,
        vpp,
        job.dp or max(job.gpus // (tp * pp), 1),
        tp > 1 and job.sequence_parallel is not False,
        job.schedule or ("interleaved" if vpp > 1 else "1f1b"),
        job.micro_batch or 1,
    )


def make_setup(request: Request, strategy: Strategy) -> Setup:
    _check_tensor_parallel(request, strategy)
    _check_degrees(request, strategy)
    _check_batch(request, strategy)
    _check_pipeline(request, strategy)
    mesh = Mesh((("tp", strategy.tp), ("dp", strategy.dp), ("pp", strategy.pp)))
    degrees = [size for _, size in mesh.axes]
    return Setup(request, strategy, mesh, place(request.topology, degrees, request.job.gpus_per_domain, strategy.pp))


def _cut_dims(model: Model) -> list[str]:
    return [dim for dim in model.sharding.tensor if dim != model.sharding.vocabulary]


def tensor_degrees(request: Request) -> list[int]:
    """Those that divide both the GPUs and every dim that they cut."""
    model = request.model
    if not model.sharding.tensor:
        return [1]
    return divisors(math.gcd(request.job.gpus, *(model.dims[dim] for dim in _cut_dims(model))))


def _check_tensor_parallel(request: Request, strategy: Strategy) -> None:
    model, tp = request.model, strategy.tp
    if tp > 1 and not model.sharding.tensor:
        raise InputError(f"--tp {tp} has nothing to cut: {model.spec.name} lists no dim under sharding.tensor")
    if undivided := [dim for dim in _cut_dims(model) if model.dims[dim] % tp]:
        sizes = listing((f"{model.dim_formulas[dim].text} ({model.dims[dim]})" for dim in undivided), "or")
        raise InputError(
            f"--tp {tp} does not divide {sizes} of {model.spec.name}. "
            f"On {request.job.gpus} GPUs, use --tp {listing(tensor_degrees(request))}."
        )
    if strategy.sequence_parallel and request.seq_len % tp:
        raise InputError(
            f"sequence parallelism needs --tp {tp} to divide --seq-len {request.seq_len}. "
            f"Use --seq-len {_nearest(request.seq_len, tp)}, or --no-sequence-parallel."
        )


def _check_degrees(request: Request, strategy: Strategy) -> None:
    gpus, tp, pp, dp = request.job.gpus, strategy.tp, strategy.pp, strategy.dp
    if gpus % (tp * pp):
        if gpus % tp:
            other = f"--tp {listing(tensor_degrees(request))}"
        else:
            other = f"--pp {listing(n for n in divisors(gpus // tp) if n <= len(request.model.layers))}"
        raise InputError(
            f"tp {tp} x pp {pp} = {tp * pp} does not divide --gpus {gpus}. "
            f"Use {other}; or --gpus {_nearest(gpus, tp * pp)}."
        )
    if tp * pp * dp != gpus:
        raise InputError(
            f"tp {tp} x pp {pp} x dp {dp} = {tp * pp * dp}, but --gpus is {gpus}. "
            f"Use --dp {gpus // (tp * pp)}, or --gpus {tp * pp * dp}."
        )


def _check_batch(request: Request, strategy: Strategy) -> None:
    batch, dp, micro_batch = request.global_batch, strategy.dp, strategy.micro_batch
    if batch % (dp * micro_batch):
        turn = dp * (strategy.pp if strategy.vpp > 1 else 1)  # interleaving takes pp microbatches at a time
        other = f"; or --micro-batch {listing(divisors(batch // turn))}" if batch % turn == 0 else ""
        raise InputError(
            f"the global batch of {batch} does not divide into dp {dp} x micro-batch {micro_batch}. "
            f"Use --global-batch {_nearest(batch, turn * micro_batch)}{other}."
        )


def _check_pipeline(request: Request, strategy: Strategy) -> None:
    pp, vpp, blocks = strategy.pp, strategy.vpp, len(request.model.layers)
    per_microbatch = strategy.dp * strategy.micro_batch
    microbatches = request.global_batch // per_microbatch
    if pp * vpp > blocks:
        workable = (n for n in divisors(request.job.gpus // strategy.tp) if n * vpp <= blocks)
        fix = f"--vpp {blocks // pp} or less" if pp <= blocks else f"--pp {listing(workable) or 1}"
        raise InputError(
            f"pp {pp} x vpp {vpp} gives {pp * vpp} stages, but {request.model.spec.name} has only {blocks} blocks, "
            f"embedding and head included. Use {fix}."
        )
    if vpp > 1 and pp == 1:
        raise InputError(f"--vpp {vpp} needs a pipeline. Give --pp 2 or more, or leave out --vpp.")
    if (vpp > 1) != (strategy.schedule == "interleaved"):
        raise InputError(
            f"--schedule {strategy.schedule} does not go with --vpp {vpp}. "
            "Use interleaved with --vpp 2 or more, and gpipe or 1f1b with --vpp 1."
        )
    if vpp > 1 and microbatches % pp:
        raise InputError(
            f"the interleaved schedule needs a multiple of pp {pp} microbatches, and this job has {microbatches}. "
            f"Use --global-batch {_nearest(request.global_batch, per_microbatch * pp)}."
        )
    if 2 * microbatches * pp * vpp > MAX_PASSES:
        raise InputError(
            f"{microbatches:,} microbatches through {pp * vpp} stages are over the limit of {MAX_PASSES:,} passes. "
            f"Use --global-batch {MAX_PASSES // (2 * pp * pp * vpp) * pp * per_microbatch} or less."
        )


def _nearest(value: int, multiple: int) -> str:
    below = value // multiple * multiple
    return listing(n for n in (below, below + multiple) if n)
