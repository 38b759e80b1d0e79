import itertools

import pytest
import torch

from tests.formats.server import serving


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def write(tmp_path):
    """Put bytes in a new file whose name says nothing about them."""
    numbers = itertools.count()

    def write(data):
        path = tmp_path / f"file{next(numbers)}"
        path.write_bytes(data)
        return path

    return write


@pytest.fixture
def server():
    with serving() as server:
        yield server
