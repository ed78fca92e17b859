import textwrap
from pathlib import Path
from typing import Annotated

import typer

import stg
from stg.cli.output import JsonFlag, show, show_json, table, warn

EXAMPLE = "stg calibrate nccl-logs/ profiles/ --topology dgx-h100 -o ours.yaml"


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="nccl-tests, Kineto or Nsight Compute files.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The topology to write.")],
    topology: Annotated[
        str | None, typer.Option(metavar="BASE", help="The preset or file to start from.  [default: by the GPU]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fit a topology file to your own measurements."""
    result = stg.calibrate(*paths, topology=topology, output=output)
    warn(result.warnings)
    if as_json:
        return show_json(result)
    errors = [
        (
            row["kind"],
            str(row["fitted"]),
            str(row["left_out"]),
            *(f"{row[k]:.1%}" if row["left_out"] else "unknown" for k in ("before", "after")),
        )
        for row in result.errors
    ]
    constants = [
        (row["key"], "none" if row["before"] is None else f"{row['before']:g}", f"{row['after']:g}")
        for row in result.constants
    ]
    show("Median error on the measurements left out of the fit")
    show(*table([("", "fitted", "left out", "before", "after"), *errors], right=range(1, 5)), "", "Constants")
    show(
        *table([("", "before", "after"), *constants], right=(1, 2)),
        "",
        "Not determined by these data, so as in the base",
    )
    show(textwrap.fill(", ".join(result.undetermined) or "none", 118, initial_indent="  ", subsequent_indent="  "))
    show("", f"Wrote {result.output}, which --topology takes")
