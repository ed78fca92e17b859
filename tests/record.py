"""Writes recordings/generated.tar.xz: bundles, each with the times that the real ASTRA-sim gave for it."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from jobs import SPREAD
from random_cases import write_random_bundle
from support import ASTRA_SIM, RECORDINGS

import stg

JOBS = [name for name, job in SPREAD.items() if job["gpus"] <= 32] + ["nvl72-144"]
MIXED_SEEDS = range(24)


def plain(member):
    member.mtime = member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main():
    if not ASTRA_SIM:
        sys.exit("set ASTRA_SIM to ASTRA-sim's binary")
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(RECORDINGS / "generated.tar.xz", "w:xz") as archive:
        for number, name in enumerate(JOBS):
            stg.generate(**SPREAD[name], compute=("replay", "roofline")[number % 2], output=Path(scratch, name))
        for seed in MIXED_SEEDS:
            write_random_bundle(Path(scratch, f"mixed-{seed}"), seed)
        for folder in sorted(Path(scratch).iterdir()):
            ranks = stg.simulate(folder, astra_sim=ASTRA_SIM).ranks
            recorded = {key: [getattr(rank, key) for rank in ranks] for key in ("finish_ns", "compute_ns")}
            (folder / "recorded.json").write_text(json.dumps(recorded))
            archive.add(folder, folder.name, filter=plain)


if __name__ == "__main__":
    main()
