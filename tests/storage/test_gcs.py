"""`gs://` through the real gcsfs, against an emulator on loopback, with no credentials."""

import socket

import fsspec
import numpy as np
import pytest
import torch

import fluximport as fx
from tests.formats.builders import assert_same
from tests.storage.test_remote_files import negated, sharded


@pytest.fixture
def connect(monkeypatch):
    """A function that points every gcsfs client at a server, and returns one."""
    # gcsfs's extended client would ask Google's own servers for the kind of a bucket, whatever the endpoint.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    gcsfs = pytest.importorskip("gcsfs")
    if fsspec.get_filesystem_class("gs") is not gcsfs.core.GCSFileSystem:
        pytest.skip("gcsfs was imported earlier, with its extended client")

    def connect(endpoint):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "project": "test", "endpoint_url": endpoint})
        return fsspec.filesystem("gs")

    return connect


@pytest.fixture
def gcs(connect):
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        yield connect(f"http://127.0.0.1:{port}")


def test_shards_are_read_and_pinned(gcs):
    state = {name: torch.randn(30, 30) for name in "abc"}
    gcs.pipe({f"bucket/m/{name}": data for name, data in sharded(state).items()})
    with fx.open_checkpoint("gs://bucket/m") as checkpoint:
        assert_same(checkpoint, state)
        gcs.pipe({f"bucket/m/{name}": data for name, data in sharded(negated(state)).items()})
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["b"])
    assert_same(fx.read_state_dict("gs://bucket/m"), negated(state))
    with pytest.raises(FileNotFoundError):
        fx.open_checkpoint("gs://bucket/absent")


@pytest.mark.parametrize("status", [401, 403])
def test_a_denial_says_how_to_read_anonymously(connect, server, status):
    connect(server.url)
    server.fault = lambda number: status
    with pytest.raises(fx.CheckpointError, match=r'w: access was denied.*"token": "anon"'):
        fx.open_checkpoint("gs://bucket/w")
