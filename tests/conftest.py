import gc
import itertools

import pytest

import stg


def pytest_collection_finish():
    """As the command does. Otherwise a third of the time goes to collecting next to nothing."""
    gc.freeze()
    gc.set_threshold(200_000)


@pytest.fixture
def generate(tmp_path):
    """Writes a job's bundle into a new folder, and returns that."""
    numbers = itertools.count()
    return lambda **job: stg.generate(output=tmp_path / f"bundle{next(numbers)}", **job).output
