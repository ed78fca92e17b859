import stg
from stg.cli.output import JsonFlag, show, show_json, table

EXAMPLE = "stg check"


def command(as_json: JsonFlag = False) -> None:
    """Say which optional tools are found."""
    tools = stg.check()
    if as_json:
        return show_json({"tools": tools})
    rows = [(tool["name"], tool["path"] or "not found", tool["remark"]) for tool in tools]
    show(f"stg {stg.__version__} works without any of these.", *table(rows))
