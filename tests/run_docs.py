"""Runs the commands of the docs and the examples with the `stg` on PATH, each page in an empty folder.

Those are the indented lines that start with `stg`, and the blocks marked `sh`. `make test-wheel` runs this.
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CAPTURES = ROOT.parent / "shared/captures"
ENVIRONMENT = ({"CAPTURES": str(CAPTURES)} if CAPTURES.is_dir() else {}) | dict(os.environ)


def passes(page):
    found = re.findall(r"(?ms)^#? {3,}(stg \w[^\n]*)$|^```sh\n(.*?)^```", page.read_text())
    with tempfile.TemporaryDirectory() as folder:
        for commands in ["stg examples"] * bool(found) + ["".join(pair) for pair in found]:
            if lacking := set(re.findall(r"\$(\w+)", commands)) - set(ENVIRONMENT):
                print(f"{page.name}: skipped for want of {', '.join(lacking)}: {commands.splitlines()[0]}")
                continue
            run = subprocess.run(["sh", "-ec", commands], env=ENVIRONMENT, cwd=folder, capture_output=True, text=True)
            if run.returncode:
                print(f"{page.name}: FAILED: {commands}\n{run.stdout[-2000:]}{run.stderr}")
                return False
    print(f"{page.name}: {len(found)} found, none failed", flush=True)
    return True


if __name__ == "__main__":
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"), reverse=True), *sorted(ROOT.glob("examples/*.yaml"))]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as threads:
        sys.exit(not all(list(threads.map(passes, pages))))
