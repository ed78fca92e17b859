"""Runs the commands of docs/walkthroughs.md in this folder, with the `stg` on PATH. `make test-wheel` does so."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    captures = ROOT.parent / "shared/captures"
    environment = ({"CAPTURES": str(captures)} if captures.is_dir() else {}) | dict(os.environ)
    for block in re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/walkthroughs.md").read_text()):
        if lacking := set(re.findall(r"\$(\w+)", block)) - set(environment):
            print(f"Skipped for want of {', '.join(lacking)}:\n{block}")
        else:
            subprocess.run(["sh", "-ec", block], env=environment, check=True)
