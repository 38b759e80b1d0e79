"""SmolLM2 on two real processes, over loopback."""

import json

import numpy as np
import pytest

import fluximport as fx
from scripts.examples import port_smollm2
from tests.examples.references import TOKENS, assert_close_to_scale, hub_file
from tests.saving.processes import run_two_processes


@pytest.mark.slow
def test_two_processes_read_half_each_and_agree_with_one(tmp_path):
    source = hub_file(port_smollm2.REPOSITORY)
    run_two_processes("tests.loading.two_processes", source, tmp_path, json.dumps(TOKENS.tolist()))

    model = fx.import_torch_ckpt(source, port_smollm2.RULES, like=port_smollm2.like)
    expected = model(TOKENS)
    for rank in range(2):
        assert_close_to_scale(np.load(tmp_path / f"logits{rank}.npy"), expected)
        report = json.loads((tmp_path / f"report{rank}.json").read_text())
        print({axis: f"{report[axis]['share']:.1%} of the kernels read" for axis in ("outputs", "inputs")})
        assert report["outputs"]["share"] <= 0.55
        assert all(1 <= report[axis]["computed"] / report[axis]["read"] < 1.01 for axis in ("inputs", "outputs"))
        assert report["restored"]
    saved = fx.load_params(tmp_path / "orbax")
    np.testing.assert_array_equal(saved["part"]["kernel"], model.layers.self_attn.k_proj.kernel[...])
