"""A text `stg report` beside TraceLens' report on the same capture.

python benchmarks/report_speed.py CAPTURE PATH/TO/TraceLens_generate_perf_report_pytorch
"""

import argparse
import sys
import tempfile
from pathlib import Path

from measure import STG, Targets, measure, median_of


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capture", type=Path, help="a Kineto trace")
    parser.add_argument("tracelens", type=Path)
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        command = [options.tracelens, "--profile_json_path", options.capture, "--output_csvs_dir", scratch]
        theirs = median_of(3, lambda: measure(command))
    own = median_of(5, lambda: measure([*STG, "report", options.capture]))
    figure = f"{own.seconds:.2f} s; TraceLens {theirs.seconds:.1f} s, {theirs.seconds / own.seconds:.1f} times as long"
    targets.report("Time", figure, "5 times", theirs.seconds >= 5 * own.seconds)
    targets.report(
        "Memory", f"{own.peak_mb:.0f} MB; TraceLens {theirs.peak_mb:.0f} MB", "less", own.peak_mb < theirs.peak_mb
    )
    return int(bool(targets.missed))


if __name__ == "__main__":
    sys.exit(main())
