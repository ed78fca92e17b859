"""`stg import` beside MLCommons' linker and converter, on a CPU capture that they can convert.

python benchmarks/import_speed.py FOLDER/OF/chakra_trace_link
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from measure import STG, Targets, measure, median_of

STEPS = 10
RECORD = """
import sys, torch
from torch import profiler

model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 4)
optimizer, inputs = torch.optim.SGD(model.parameters(), 0.1), torch.ones(2, 8, 32)
observer = profiler.ExecutionTraceObserver().register_callback("host.json")
schedule = profiler.schedule(wait=0, warmup=1, active=int(sys.argv[1]), repeat=1)
with profiler.profile(
    schedule=schedule, record_shapes=True, execution_trace_observer=observer,
    on_trace_ready=lambda done: done.export_chrome_trace("kineto.json"),
) as running:
    for _ in range(int(sys.argv[1]) + 1):
        model(inputs).sum().backward()
        optimizer.step()
        running.step()
observer.unregister_callback()
"""


def record(folder: Path, steps: int) -> Path:
    folder.mkdir()
    measure([sys.executable, "-c", RECORD, steps], cwd=folder)
    return folder


def as_ranks(source: Path, folder: Path, ranks: int) -> Path:
    folder.mkdir()
    host, kineto = (source / "host.json").read_text(), (source / "kineto.json").read_text()
    pid = re.search(r'"pid": (\d+)', host)[1]
    for rank in range(ranks):
        info = json.dumps({"distributedInfo": {"rank": rank, "world_size": ranks}})[:-1]
        for kind, text in (("host", host), ("kineto", kineto.replace("{", f"{info},", 1))):
            (folder / f"{kind}.{rank}.json").write_text(text.replace(f'"pid": {pid}', f'"pid": {rank + 1}'))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tools", type=Path, help="the folder of chakra_trace_link and chakra_converter")
    tools, targets = parser.parse_args().tools.absolute(), Targets()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)

        def imported(folder: Path, runs: int = 3):
            return median_of(runs, lambda: measure([*STG, "import", folder, "-o", scratch / "bundle"]))

        small, large = record(scratch / "small", STEPS), record(scratch / "large", 10 * STEPS)
        own, tenfold = imported(small), imported(large, 1)
        work = Path(shutil.copytree(small, scratch / "official"))
        traces = ["--chakra-host-trace", "host.json", "--chakra-device-trace", "kineto.json"]
        link = measure([tools / "chakra_trace_link", "--rank", 0, *traces, "--output-file", "linked.json"], cwd=work)
        convert = measure(
            [tools / "chakra_converter", "PyTorch", "--input", "linked.json", "--output", "0.et"], cwd=work
        )
        theirs, size_mb = link.seconds + convert.seconds, sum(path.stat().st_size for path in small.iterdir()) / 1e6
        figure = f"{own.seconds:.2f} s, {own.peak_mb:.0f} MB; the official tools {theirs:.1f} s, "
        figure += f"{max(link.peak_mb, convert.peak_mb):.0f} MB, {theirs / own.seconds:.1f} times as long"
        targets.report(f"{STEPS} steps, {size_mb:.0f} MB of JSON", figure, "5 times", theirs >= 5 * own.seconds)
        growth = (tenfold.seconds / own.seconds, tenfold.peak_mb / own.peak_mb)
        targets.report(
            "Ten times the steps", "{:.1f} times the time, {:.1f} the memory".format(*growth), "10", max(growth) <= 10
        )
        few, many = (imported(as_ranks(small, scratch / f"ranks{ranks}", ranks), 1).peak_mb for ranks in (2, 16))
        targets.report("2 ranks, then 16", f"{few:.0f} MB, {many:.0f} MB", "within 10%", many <= 1.1 * few)
    return int(bool(targets.missed))


if __name__ == "__main__":
    sys.exit(main())
