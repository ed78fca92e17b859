"""The published training runs, each as a job."""

import csv
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from constants import Constant, settings

import stg

# What a row's notes say of its software, and the setting that says the same.
NOTED = {
    r"\bEager\b": {"framework.compiled": False},
    r"\bCompiled\b": {"framework.compiled": True},
    r"(?<!no )async TP": {"framework.tp_overlap": True},
    r"BF16 gradients|bf16 gradient sync|precision PURE": {"framework.gradient_dtype": "bf16"},
    r"All-to-all overlap on": {"framework.overlap_all_to_all": True},
    # stg has no multi-token head. One more layer stands for the one that it holds.
    r"1 MTP layer": {"layers": 62},
}
SOURCES = {
    "kor22": "Korthikanti et al.",
    "nar21": "Narayanan et al.",
    "mlm24": "Megatron-LM",
    "llama3paper": "Llama 3 paper",
    "dgxc": "DGX Cloud",
    "mb": "Megatron-Bridge",
    "titan": "torchtitan",
    "torchao": "torchao",
    "foundry": "llm-foundry",
    "gcp": "Google Cloud",
    "fms": "fms-fsdp",
}
_DEGREES = ("gpus", "seq_len", "global_batch", "micro_batch", "tp", "cp", "pp", "vpp", "ep")


@dataclass(frozen=True)
class Run:
    name: str
    grade: str
    source: str
    job: dict[str, Any]
    step_time_s: float
    memory_bytes: float | None
    memory_is_reserved: bool
    offloads: bool

    def estimate(self, values: Mapping[Constant, float]) -> "stg.Estimate":
        changes = self.job["set"] | settings(values, self.job["topology"], self.job["framework"])
        return stg.estimate(**self.job | {"set": changes})

    def predicted_bytes(self, estimate: "stg.Estimate") -> int:
        return estimate.peak_memory_bytes - (0 if self.memory_is_reserved else estimate.memory_bytes["slack"])


def _job(row: Mapping[str, str]) -> dict[str, Any]:
    job: dict[str, Any] = {
        key: row[key] for key in ("model", "topology", "framework", "dtype", "recompute") if row[key]
    }
    job |= {key: int(row[key]) for key in _DEGREES if row[key]}
    job |= {"zero": 3, "shard_group": 8} if row["zero"] == "hsdp" else {"zero": int(row["zero"])}
    job["sequence_parallel"] = row["sequence_parallel"] == "1"
    changes: dict[str, Any] = {}
    if row["layers"]:
        job["model"] = "gpt2"
        changes = {key: int(row[key]) for key in ("layers", "hidden", "heads", "ffn", "vocab")}
    if row["scale_out_gbps_per_gpu"]:
        changes["topology.scale_out.bandwidth"] = float(row["scale_out_gbps_per_gpu"]) / 8
    if row["recomputed"]:
        changes["framework.selective"] = row["recomputed"]
    if capacity := re.search(r"Capacity factor (\d+\.\d+)", row["notes"]):
        job["capacity_factor"] = float(capacity[1])
    for pattern, setting in NOTED.items():
        changes |= setting if re.search(pattern, row["notes"]) else {}
    return job | {"set": changes}


def read_runs(shared: Path) -> list[Run]:
    with open(shared / "reference/training-runs.csv", newline="") as file:
        return [
            Run(
                row["id"],
                row["grade"],
                next(
                    (name for prefix, name in SOURCES.items() if row["id"].startswith(prefix)),
                    row["source"].split("@")[0],
                ),
                _job(row),
                float(row["step_time_s"]),
                float(row["peak_mem_gib"]) * 2**30 if row["peak_mem_gib"] else None,
                row["mem_kind"] == "reserved",
                "offload" in row["notes"],
            )
            for row in csv.DictReader(file)
        ]
