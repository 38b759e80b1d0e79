"""Running, on the CPU, the code that only arrays on a GPU or a TPU reach."""

import pytest


@pytest.fixture
def accelerator(monkeypatch):
    """Treat every array as off the host, and fetch it in tiny parts. The list holds the arrays that were so treated."""
    seen = []
    monkeypatch.setattr("fluximport.targets.arrays.is_on_host", lambda array: bool(seen.append(array.shape)))
    monkeypatch.setattr("fluximport.targets.arrays._FETCH_BYTES", 64)
    return seen
