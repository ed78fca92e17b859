import itertools

import pytest

import stg


@pytest.fixture
def generate(tmp_path):
    """Writes a job's bundle into a new folder, and returns that."""
    numbers = itertools.count()
    return lambda **job: stg.generate(output=tmp_path / f"bundle{next(numbers)}", **job).output
