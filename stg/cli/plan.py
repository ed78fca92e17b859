from typing import Annotated, Any

import typer

import stg
from stg.cli.job_options import takes_job
from stg.cli.job_text import headline
from stg.cli.output import JsonFlag, show, show_json, table, warn
from stg.units import counted, memory_text, time_text

NAME = "plan"
EXAMPLE = "stg plan --model llama3-70b --gpus 64 --topology dgx-h100 --global-batch 256"

TopFlag = Annotated[str, typer.Option("--top", metavar="N", help="How many plans to list.")]
_HEADINGS = {"zero": "ZeRO", "micro_batch": "micro", "recompute": "recompute", "schedule": "schedule"}


@takes_job
def command(job: dict[str, Any], top: TopFlag = "5", as_json: JsonFlag = False) -> None:
    """Rank the plans that fit. What you give is kept; the other degrees and choices are searched."""
    ranking = stg.plan(top=top, **job)
    warn(ranking.warnings)
    if as_json:
        return show_json(ranking)
    plans, first = ranking.plans, ranking.plans[0]
    experts = ["ep"] * any(plan.job["ep"] > 1 for plan in plans)
    keys = ["tp", "cp", "dp", "pp", "vpp", *experts, *_HEADINGS]
    rows = [["", *(_HEADINGS.get(key, key) for key in keys), "step", "MFU", "memory", "bubble", "exposed"]]
    for place, plan in enumerate(plans, 1):
        time = time_text(plan.step_time_s * 1e9, first.step_time_s * 1e9)
        figures = (time, f"{plan.mfu:.1%}", memory_text(plan.peak_memory_bytes), f"{plan.bubble:.1%}")
        rows.append([str(place), *(str(plan.job[key]) for key in keys), *figures, f"{plan.exposed_comm:.1%}"])
    words = (len(keys) - 1, len(keys))
    batch = f"{counted(first.job['global_batch'], 'sequence')} of {counted(first.job['seq_len'], 'token')}"
    show(
        headline(first),
        f"For {batch}, the fastest that fit in {memory_text(first.device_memory_bytes)}, "
        f"of {counted(ranking.considered, 'legal plan')}:",
        "",
        *table(rows, right=[column for column in range(len(rows[0])) if column not in words]),
        "",
        *table([(str(place), plan.command) for place, plan in enumerate(plans, 1)], right=[0]),
    )
