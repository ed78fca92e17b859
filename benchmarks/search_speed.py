"""Planning and sweeping, beside one `stg estimate` of a stated plan.

python benchmarks/search_speed.py
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

from measure import STG, Targets, measure, median_of

LARGE = ["--model", "llama3.1-405b", "--gpus", "16384"]
SWEEP = {
    "base": {"model": "llama3-70b", "gpus": 512, "global_batch": 1024},
    "grid": {
        "tp": [1, 2, 4, 8],
        "pp": [1, 2, 4, 8, 16],
        "micro_batch": [1, 2],
        "hidden": [4096, 6144, 8192, 10240, 12288],
        "topology.scale_out.bandwidth": [12.5, 25, 50, 100, 200],
    },
}


def main() -> int:
    targets = Targets()
    floor = median_of(3, lambda: measure([*STG, "estimate", *LARGE, "--tp", "8", "--pp", "16", "--vpp", "8"]))
    targets.report("One estimate of llama3.1-405b on 16,384 GPUs", f"{floor.seconds:.2f} s")
    for name, job, most_s in (
        ("llama3.1-405b on 16,384 of nvl72", LARGE, 10),
        ("the same on dgx-h100", [*LARGE, "--topology", "dgx-h100"], 10),
        ("the same with a batch of 2,048", [*LARGE, "--topology", "dgx-h100", "--global-batch", "2048"], 10),
        ("deepseek-v3 on 1,024 of nvl72", ["--model", "deepseek-v3", "--gpus", "1024"], None),
    ):
        plan = measure([*STG, "plan", *job])
        figure = f"{plan.seconds:.1f} s, {plan.peak_mb:.0f} MB; as long as {plan.seconds / floor.seconds:.0f} estimates"
        targets.report(
            f"Planning {name}", figure, f"{most_s} s" if most_s else "", not most_s or plan.seconds <= most_s
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "sweep.json").write_text(json.dumps(SWEEP))
        first, again = (measure([*STG, "sweep", "sweep.json", "-o", "out"], cwd=folder) for _ in range(2))
        with (folder / "out/results.csv").open(newline="") as file:
            estimated = sum(row["status"] == "ok" for row in csv.DictReader(file))
    figure = f"{first.seconds:.1f} s; as long as {first.seconds / floor.seconds:.0f} estimates"
    targets.report(f"A sweep of {estimated:,} estimates", figure, "60 s", estimated == 1000 and first.seconds <= 60)
    targets.report("The same again, with all done", f"{again.seconds:.1f} s")
    return int(bool(targets.missed))


if __name__ == "__main__":
    sys.exit(main())
