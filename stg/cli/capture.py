from typing import Annotated

import typer

import stg
from stg.cli.importing import show_import
from stg.cli.output import JsonFlag
from stg.cli.shared_flags import BundleFlag

EXAMPLE = "stg capture examples/convnet_ddp.py:build --gpus 8 -o bundle"


def command(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="It returns a module and example inputs.")],
    output: BundleFlag,
    gpus: Annotated[str, typer.Option(metavar="N", help="The size of the fake process group.")] = "1",
    topology: Annotated[str, typer.Option(metavar="NAME", help="A preset or a file.")] = "nvl72",
    every_rank: Annotated[bool, typer.Option("--every-rank", help="Trace each rank, if their code differs.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Trace a PyTorch model into a bundle, with no GPU and no weights. This runs the Python in FILE.py."""
    show_import(stg.capture(target, output=output, gpus=gpus, topology=topology, every_rank=every_rank), as_json)
