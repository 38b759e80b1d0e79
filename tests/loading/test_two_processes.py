"""SmolLM2 on two real processes, over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import fluximport as fx
from scripts.examples import port_smollm2
from tests.examples.references import TOKENS, assert_close_to_scale, hub_file


def test_two_processes_read_half_each_and_agree_with_one(tmp_path):
    source = hub_file(port_smollm2.REPOSITORY)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    arguments = [str(port), source, str(tmp_path), json.dumps(TOKENS.tolist())]
    command, root = [sys.executable, "-m", "tests.loading.two_processes"], Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, str(rank), *arguments], env=environment, cwd=root) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()

    model = fx.import_torch_ckpt(source, port_smollm2.RULES, like=port_smollm2.like)
    expected = model(TOKENS)
    for rank in range(2):
        assert_close_to_scale(np.load(tmp_path / f"logits{rank}.npy"), expected)
        report = json.loads((tmp_path / f"report{rank}.json").read_text())
        print({axis: f"{report[axis]['share']:.1%} of the kernels read" for axis in ("outputs", "inputs")})
        assert report["outputs"]["share"] <= 0.55
        assert all(1 <= report[axis]["computed"] / report[axis]["read"] < 1.01 for axis in ("inputs", "outputs"))
        assert report["restored"]
        assert "Save an Orbax folder" in report["refusal"]
    saved = fx.load_params(tmp_path / "orbax")
    np.testing.assert_array_equal(saved["part"]["kernel"], model.layers.self_attn.k_proj.kernel[...])
    assert not (tmp_path / "part.safetensors").exists()
