"""The reading options on `hf://`, against a stand-in for the Hub on loopback."""

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import fluximport as fx
from tests.checkpoint.packed_samples import LORA, QUANTIZED, assert_close, expected
from tests.formats.builders import saved
from tests.storage.test_hub import _local_hub  # noqa: F401


def publish(server, repo, files):
    for revision in ("main", "c" * 40):
        server.files |= {f"/org/{repo}/resolve/{revision}/{name}": data for name, data in files.items()}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_quantized_model_and_an_adapter_read_online_and_then_offline(server, monkeypatch):
    for repo, folder in {"int4": QUANTIZED / "ct_int4", "base": LORA / "plain/base", "lora": LORA / "plain"}.items():
        publish(server, repo, files_in(folder))
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert_close(fx.read_state_dict("hf://org/int4", dequantize="float32"), expected(QUANTIZED / "ct_int4"))
        merged = fx.read_state_dict("hf://org/base", adapter="hf://org/lora", dequantize="float32")
        assert_close(merged, expected(LORA / "plain"))


@pytest.mark.parametrize("name", ["ct_int4", "bnb_nf4_double", "bnb_int8"])
def test_opening_a_packed_model_downloads_no_weights(server, tmp_path, name):
    publish(server, "packed", files_in(QUANTIZED / name))
    with fx.open_checkpoint("hf://org/packed", dequantize="float32") as checkpoint:
        assert not list(tmp_path.glob("*/snapshots/*/model.safetensors"))
        assert_close(checkpoint, expected(QUANTIZED / name))


def test_parts_in_a_subfolder(server):
    weight = torch.randn(4, 3)
    publish(
        server,
        "big",
        {f"original/consolidated.0{n}.pth": saved({"w": w.clone()}) for n, w in enumerate(weight.chunk(2))},
    )
    np.testing.assert_array_equal(fx.read_state_dict("hf://org/big/original", parts={"w": 0})["w"], weight)
