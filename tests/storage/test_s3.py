"""`s3://` through the real s3fs: against moto's server, and against the server that misbehaves on request."""

import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from fluximport.storage import retries
from fluximport.storage.sources import locate
from tests.formats.builders import assert_same, saved
from tests.storage.s3 import confine_aws
from tests.storage.test_remote_files import negated, sharded


@pytest.fixture
def state():
    return {name: torch.randn(30, 30) for name in "abc"}


def test_files_and_folders(s3, state):
    files = {f"m/{name}": data for name, data in sharded(state).items()}
    files |= {
        "one/": b"",
        "one/best": saved(state),
        "run/latest": b"5",
        "run/5/mp_rank_00_model_states.pt": saved(state),
    }
    for name, data in files.items():
        s3.put(name, data)
    for path in ("m", "m/", "m/model.safetensors.index.json", "one", "one/best", "run"):
        assert_same(fx.read_state_dict(f"{s3.url}/{path}"), state)
    with pytest.raises(FileNotFoundError):
        fx.open_checkpoint(f"{s3.url}/absent")


@pytest.mark.parametrize("keep", [None, 100], ids=["same size", "shorter"])
def test_a_replaced_object_is_an_error_until_it_is_opened_again(s3, state, keep):
    s3.put("m/best.safetensors", safetensors.torch.save(state))
    with fx.open_checkpoint(f"{s3.url}/m") as checkpoint:
        s3.put("m/best.safetensors", safetensors.torch.save(state))
        assert_same(checkpoint, state)
        s3.put("m/best.safetensors", safetensors.torch.save(negated(state))[:keep])
        with pytest.raises(fx.CheckpointError, match=r"best\.safetensors: the file changed after it was opened"):
            np.asarray(checkpoint["b"])
    s3.put("m/best.safetensors", safetensors.torch.save(negated(state)))
    assert_same(fx.read_state_dict(f"{s3.url}/m"), negated(state))


def test_a_replaced_or_removed_shard_is_an_error(s3, state):
    for name, data in sharded(state).items():
        s3.put(name, data)
    with fx.open_checkpoint(s3.url) as checkpoint:
        s3.put("b 1.safetensors", sharded(negated(state))["b 1.safetensors"])
        s3.client.delete_object(Bucket=s3.name, Key="c 1.safetensors")
        for name, cause in (("b", "changed"), ("c", "was removed")):
            with pytest.raises(fx.CheckpointError, match=f"{cause} after it was opened"):
                np.asarray(checkpoint[name])


def test_a_named_version_stays_readable(s3):
    s3.client.put_bucket_versioning(Bucket=s3.name, VersioningConfiguration={"Status": "Enabled"})
    version = s3.client.put_object(Bucket=s3.name, Key="w", Body=b"old")["VersionId"]
    s3.put("w", b"new")
    file, _ = locate(f"{s3.url}/w?versionId={version}", {"version_aware": True})
    assert file.read(0, 3) == b"old"


@pytest.fixture
def bucket(server, monkeypatch, state):
    confine_aws(monkeypatch, server.url)
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    server.files["/bucket/w"] = saved(state)
    return "s3://bucket/w"


def test_a_denied_request_is_not_repeated(server, bucket):
    server.fault = lambda number: 403
    with pytest.raises(fx.CheckpointError, match=r'denied.*storage_options=\{"anon": True\}'):
        fx.open_checkpoint(bucket)
    assert server.requests == 1


def test_missing_credentials_say_how_to_read_anonymously(server, bucket, state, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(fx.CheckpointError, match=r'w: found no credentials.*storage_options=\{"anon": True\}'):
        fx.open_checkpoint(bucket)
    file, _ = locate(bucket, {"anon": True})
    assert file.read(0, file.size) == saved(state)


@pytest.mark.parametrize("fault", ["drop", "short", "shifted", "no ranges"])
def test_an_unreliable_store_gives_the_right_values(server, bucket, state, fault):
    with fx.open_checkpoint(bucket) as checkpoint:
        first = server.requests
        server.fault = lambda number: fault if number - first in (1, 3) else None
        assert_same(checkpoint, state)
