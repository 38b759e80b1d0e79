"""`hf://` against a stand-in for the Hub on loopback, through the real client."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, hf_api

import fluximport as fx
from fluximport.storage import hub, retries
from tests.formats.builders import assert_same, saved
from tests.storage.test_remote_files import negated, sharded


@pytest.fixture(autouse=True)
def _local_hub(server, tmp_path, monkeypatch):
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    # Listings go through a client that copied the endpoint when the package was imported.
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(hub, "_SMALL_FILE_BYTES", 1000)
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)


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


FIRST, SECOND = "1" * 40, "2" * 40
GATED = (401, {"X-Error-Code": "GatedRepo"})


def push(server, commit, files):
    """Make `commit` the head of main. Earlier commits stay."""
    server.has_folders = False
    server.files = {path: data for path, data in server.files.items() if "/main/" not in path}
    for revision in ("main", commit):
        server.files |= {f"/org/repo/resolve/{revision}/{name}": data for name, data in files.items()}
        listed = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        server.files[f"/api/models/org/repo/tree/{revision}"] = json.dumps(listed).encode()

    def describe(path, data):
        asked = path.split("/")[4]
        return type(server).describe(server, path, data) | {"X-Repo-Commit": commit if asked == "main" else asked}

    server.describe = describe


@pytest.mark.parametrize("moment", range(2, 18))
def test_every_shard_comes_from_the_commit_that_was_opened(server, moment):
    state = {name: torch.randn(size, size) for name, size in zip("abc", (30, 3, 30), strict=True)}
    push(server, FIRST, sharded(state))
    server.fault = lambda number: push(server, SECOND, sharded(negated(state))) if number == moment else None
    assert_same(fx.read_state_dict("hf://org/repo"), state)
    assert server.requests >= moment
    assert_same(fx.read_state_dict("hf://org/repo"), negated(state))


def test_what_was_read_can_be_read_offline(server, state, monkeypatch):
    for commit, values in ((FIRST, negated(state)), (SECOND, state)):
        push(server, commit, {"model.safetensors": safetensors.torch.save(values)})
        fx.read_state_dict("hf://org/repo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(fx.read_state_dict("hf://org/repo"), state)
    assert_same(fx.read_state_dict(f"hf://org/repo@{FIRST}"), negated(state))


def test_a_commit_that_is_gone_is_an_error(server, state):
    push(server, FIRST, {"model.safetensors": safetensors.torch.save(state)})
    with fx.open_checkpoint("hf://org/repo") as checkpoint:
        server.files.clear()
        push(server, SECOND, {"model.safetensors": safetensors.torch.save(negated(state))})
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["w"])


@pytest.mark.parametrize("address", ["hf://org/repo", "hf://org/repo/unet", "hf://org/repo/model.safetensors"])
@pytest.mark.parametrize(("fault", "message", "most"), [(503, "503", 6), (403, "403", 1), (GATED, "gated", 1)])
def test_a_failing_hub_is_not_a_missing_file(server, address, fault, message, most):
    server.fault = lambda number: fault
    with pytest.raises(fx.CheckpointError, match=message) as raised:
        fx.open_checkpoint(address)
    assert not isinstance(raised.value, FileNotFoundError)
    assert server.requests == most


def test_a_passing_failure_does_not_choose_other_weights(server, state):
    push(
        server, FIRST, {"model.safetensors": safetensors.torch.save(state), "pytorch_model.bin": saved(negated(state))}
    )
    server.fault = lambda number: 503 if number <= 2 else None
    assert_same(fx.read_state_dict("hf://org/repo"), state)


def cache(tmp_path, files):
    """A snapshot as `hf download --include` leaves it: some of the files, and no record of those that are absent."""
    root = tmp_path / "models--org--repo"
    for name, data in {"refs/main": FIRST.encode(), **{f"snapshots/{FIRST}/{n}": d for n, d in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


@pytest.fixture(params=["offline", 503, GATED], ids=["offline", "down", "gated"])
def out_of_reach(request, server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline")
    server.fault = lambda number: request.param


@pytest.mark.parametrize("folder", ["", "unet/"])
@pytest.mark.parametrize("layout", [sharded, lambda state: {"best.pt": saved(state)}], ids=["shards", "unusual name"])
def test_a_partial_cache_serves_when_the_hub_does_not(out_of_reach, tmp_path, state, folder, layout):
    cache(tmp_path, {folder + name: data for name, data in layout(state).items()})
    assert_same(fx.read_state_dict(f"hf://org/repo/{folder}"), state)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_weights_that_are_not_cached_are_blamed_on_the_connection(out_of_reach, tmp_path, state, name):
    cache(tmp_path, {name: sharded(state)["model.safetensors.index.json"]})
    with pytest.raises(fx.CheckpointError, match=r"HF_HUB_OFFLINE|503|gated"):
        fx.open_checkpoint("hf://org/repo")


def test_offline_a_file_that_is_not_cached_is_not_found(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for address in ("hf://org/repo", "hf://org/repo/best.pt"):
        with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
            fx.open_checkpoint(address)


@pytest.mark.parametrize(
    "fault", [(401, {"X-Error-Code": "RepoNotFound"}), (404, {"X-Error-Code": "RevisionNotFound"})]
)
def test_a_private_repository_or_an_unknown_revision_is_not_found(server, fault):
    server.fault = lambda number: fault
    with pytest.raises(FileNotFoundError, match="hf://org/repo"):
        fx.open_checkpoint("hf://org/repo@v1")


def test_a_small_file_is_downloaded_on_opening(server, tmp_path):
    push(server, FIRST, {"model.safetensors": safetensors.torch.save({"w": torch.ones(2)})})
    fx.open_checkpoint("hf://org/repo", storage_options={"ignored": True}).close()
    assert (tmp_path / f"models--org--repo/snapshots/{FIRST}/model.safetensors").exists()


@pytest.mark.parametrize("moment", [1, 2, 3])
def test_the_wait_in_the_rate_limit_header_is_kept(server, state, monkeypatch, moment):
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append))
    push(server, FIRST, {"model.safetensors": safetensors.torch.save(state)})
    limited = (429, {"RateLimit": '"api";r=9;t=200, "resolvers";r=0;t=41'})
    server.fault = lambda number: limited if number == moment else None
    fx.open_checkpoint("hf://org/repo/model.safetensors").close()
    assert waits == [41]
    assert server.sent < 1000


@pytest.mark.parametrize("other", ["an adapter", "two models"])
def test_a_repository_that_holds_more_than_one_model(server, state, other):
    data = safetensors.torch.save(state)
    others = {"adapter_model.safetensors": data} if other == "an adapter" else sharded(state)
    push(server, FIRST, {"model.safetensors": data} | others)
    with pytest.raises(fx.CheckpointError, match=other):
        fx.open_checkpoint("hf://org/repo")
