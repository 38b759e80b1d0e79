import itertools
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.storage.s3 import s3, s3_server  # noqa: F401
from tests.storage.server import serving

# Set before JAX starts, so that every test runs with several devices in sight.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=8"
# Test models are tiny, and PyTorch's spinning threads would only fight the other test workers for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Keras picks its backend when it is imported.
os.environ["KERAS_BACKEND"] = "jax"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party files beside the checkout, which users do not have."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the third-party files in ../shared")
    return folder


@pytest.fixture(autouse=True)
def _seeded():
    if torch := sys.modules.get("torch"):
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
