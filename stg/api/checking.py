"""`stg.check`."""

import os
from typing import Any

from stg.astra.backends import BACKENDS, Backend, BackendName, backend_named_in
from stg.astra.runner import find_binary


def check() -> list[dict[str, Any]]:
    """The optional tools that stg can use: each one's `name`, its `path` or None, and a `remark`."""
    return [_simulator(name, backend) for name, backend in BACKENDS.items()]


def _simulator(name: BackendName, backend: Backend) -> dict[str, Any]:
    named = os.environ.get(backend.variable, "")
    path = find_binary(named or backend.binary)
    if path is None and named:
        remark = f"{backend.variable} is {named}, which is not a program"
    elif path is None:
        remark = f"set {backend.variable} to the path of {backend.binary}"
    elif backend_named_in(path.name) not in (None, name):
        remark = f"{backend.variable} names {path.name}, which is another backend"
        path = None
    else:
        remark = f"from {backend.variable if named else 'PATH'}"
    return {"name": f"ASTRA-sim, {name} backend", "path": str(path) if path else None, "remark": remark}
