"""`hf://` against a stand-in for the Hub on loopback, through the real client."""

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import fluximport as fx
from fluximport.storage import hub
from tests.formats.builders import assert_same, saved


@pytest.fixture(autouse=True)
def _local_hub(server, tmp_path, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hub, "_SMALL_FILE_BYTES", 1000)


@pytest.fixture
def state():
    return {"w": torch.randn(100, 100)}


def test_headers_come_by_range_and_tensors_through_the_cache(server, state, monkeypatch):
    data = server.files["/org/repo/resolve/main/model.safetensors"] = safetensors.torch.save(state)
    server.files["/org/repo/resolve/main/pytorch_model.bin"] = saved({"other": torch.ones(1)})
    with fx.open_checkpoint("hf://org/repo") as checkpoint:
        assert server.sent < 1000
        assert_same(checkpoint, state)
    assert_same(fx.read_state_dict("hf://org/repo"), state)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(fx.read_state_dict("hf://org/repo"), state)
    assert server.sent < len(data) + 1000


@pytest.mark.parametrize(
    ("address", "path"),
    [
        ("org/repo", "main/pytorch_model.bin"),
        ("org/repo@v1.0/sub/best.pt", "v1.0/sub/best.pt"),
        ("org/repo@refs/pr/3/unet", "refs/pr/3/unet/diffusion_pytorch_model.bin"),
    ],
)
@pytest.mark.parametrize("fault", [None, "no ranges"])
def test_revisions_files_and_subfolders(server, state, address, path, fault):
    server.files[f"/org/repo/resolve/{path}"] = saved(state)
    server.fault, server.has_folders = lambda number: fault, False
    with fx.open_checkpoint(f"hf://{address}") as checkpoint:
        assert_same(checkpoint, state)
    with pytest.raises(fx.CheckpointError, match="closed"):
        np.asarray(checkpoint["w"])


def test_what_is_not_on_the_hub():
    with pytest.raises(FileNotFoundError, match=r"hf://org/repo/absent\.pt"):
        fx.open_checkpoint("hf://org/repo/absent.pt")
    with pytest.raises(fx.CheckpointError, match="has the form"):
        fx.open_checkpoint("hf://")
