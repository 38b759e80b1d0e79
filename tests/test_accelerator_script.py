"""The script for GPUs and TPUs, on the CPU at its small size."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/benchmarks/check_accelerator.py"


@pytest.mark.slow
def test_every_step_but_cudnn_passes():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    result = subprocess.run([sys.executable, SCRIPT, "--small"], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    outcomes = dict(re.findall(r"(?m)^(.+?) +(ok|skipped) ", result.stdout))
    assert len(outcomes) == 12
    assert all((outcome == "skipped") == ("cudnn" in name) for name, outcome in outcomes.items())
    assert re.search(r"fluximport [\d.]+ GB/s, the recipe [\d.]+ GB/s, device_put", result.stdout)
    assert "times PyTorch's speed" in result.stdout
