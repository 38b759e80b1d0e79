import sys

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _quick_initializers(monkeypatch):
    """Keras's random initializers are compiled for each shape, which would be most of these tests' time."""
    if keras := sys.modules.get("keras"):
        generator = np.random.default_rng(0)

        def draw(_, shape, dtype=None):
            return generator.uniform(-0.5, 0.5, shape).astype(dtype or "float32")

        for name in ("GlorotUniform", "Orthogonal", "RandomUniform"):
            monkeypatch.setattr(getattr(keras.initializers, name), "__call__", draw)
