import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.1.0"


@cache
def code_digest() -> str:
    """Differs between any two copies of stg that could give different numbers, whatever their versions say."""
    package = Path(__file__).parent
    paths = sorted(path for pattern in ("*.py", "*.json") for path in package.rglob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
