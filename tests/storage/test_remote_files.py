import json
import threading
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from fluximport.cli.main import main
from fluximport.storage import retries
from fluximport.storage.sources import locate
from tests.formats.builders import assert_same, saved, zipped

CONTAINERS = {"safetensors": safetensors.torch.save, "zip": saved, "legacy": lambda s: saved(s, legacy=True)}


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)


@pytest.fixture
def state():
    return {name: torch.randn(400, 400) for name in "abc"}


def negated(state):
    return {name: -tensor for name, tensor in state.items()}


def sharded(state):
    files = {f"{name} 1.safetensors": safetensors.torch.save({name: tensor}) for name, tensor in state.items()}
    index = {"weight_map": dict(zip(state, files, strict=True))}
    return files | {"model.safetensors.index.json": json.dumps(index).encode()}


@pytest.mark.parametrize("container", CONTAINERS)
def test_inspect_fetches_headers_only(server, state, capsys, container):
    server.files["/w"] = CONTAINERS[container](state)
    assert main(["inspect", f"{server.url}/w?signature=secret"]) == 0
    output = capsys.readouterr().out
    assert "3 tensors" in output
    assert "secret" not in output
    assert server.sent < (70_000 if container == "legacy" else 4000)


def test_a_slice_fetches_only_its_bytes(server, state):
    server.files["/w"] = saved(state)
    with fx.open_checkpoint(f"{server.url}/w") as checkpoint:
        np.testing.assert_array_equal(checkpoint["b"][10:12], state["b"][10:12].numpy())
    assert server.sent < 8000
    with pytest.raises(fx.CheckpointError, match="closed"):
        checkpoint["b"][0]


@pytest.mark.parametrize("container", ["safetensors", "zip"])
@pytest.mark.parametrize(
    "fault",
    [
        lambda number: "short",
        lambda number: "drop long",
        lambda number: "drop" if number in (1, 3, 6, 7, 10) else None,
        lambda number: 503 if number in (1, 2, 6, 9) else None,
        lambda number: "shifted" if number in (3, 6, 7, 10) else None,
        lambda number: "no ranges" if number > 4 else None,
    ],
    ids=["short reads", "long ones drop", "some drop", "busy", "wrong range", "stops serving ranges"],
)
def test_an_unreliable_server_gives_the_right_values(server, state, container, fault):
    server.files["/w"], server.fault = CONTAINERS[container](state), fault
    assert_same(fx.read_state_dict(f"{server.url}/w"), state)


@pytest.mark.parametrize("fault", ["no ranges", "no length"])
def test_a_server_that_ignores_range_is_downloaded_from_once(server, state, fault):
    server.files["/w"], server.fault = saved(state), lambda number: fault
    assert_same(fx.read_state_dict(f"{server.url}/w"), state)
    assert server.requests == 2


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (500, "6 attempts.*500", 6),
        ("drop", "6 attempts", 6),
        (403, "403 Forbidden.*Authorization", 1),
        (400, "400", 1),
        ((503, {"Retry-After": "86400"}), "a wait of 86400 seconds", 1),
    ],
)
def test_retries_are_bounded(server, state, fault, message, requests):
    server.files["/w"], server.fault = saved(state), lambda number: fault
    with pytest.raises(fx.CheckpointError, match=f"{server.url}/w: .*{message}"):
        fx.open_checkpoint(f"{server.url}/w?signature=secret")
    assert server.requests == requests


def test_missing_empty_and_changed_files(server, state):
    server.files |= {"/w": saved(state), "/empty": b""}
    with pytest.raises(FileNotFoundError):
        fx.open_checkpoint(f"{server.url}/absent")
    with pytest.raises(fx.CheckpointError, match="empty"):
        fx.open_checkpoint(f"{server.url}/empty")
    with fx.open_checkpoint(f"{server.url}/w") as checkpoint:
        server.files["/w"] = saved(negated(state))
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["a"])


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(("header", "wait"), [("7", 7), (formatdate(1_000_020, usegmt=True), 20), ("soon", 0)])
def test_retry_after_is_honoured(server, state, monkeypatch, status, header, wait):
    waits = []
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append, time=lambda: 1_000_000))
    server.files["/w"] = saved(state)
    server.fault = lambda number: (status, {"Retry-After": header}) if number in (1, 9) else None
    assert_same(fx.read_state_dict(f"{server.url}/w"), state)
    assert waits == [wait, wait]


@pytest.mark.parametrize("fault", [None, "no ranges"])
def test_a_file_with_only_a_date_is_pinned_by_it(server, state, fault):
    server.files["/w"] = safetensors.torch.save(state)
    server.describe = lambda path, data: {"Last-Modified": formatdate(1000, usegmt=True)}
    with fx.open_checkpoint(f"{server.url}/w") as checkpoint:
        assert_same(checkpoint, state)
        server.files["/w"], server.fault = safetensors.torch.save(negated(state)), lambda number: fault
        server.describe = lambda path, data: {"Last-Modified": formatdate(1001, usegmt=True)}
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["a"])


def test_mirrors_that_agree_on_the_etag_may_differ_in_the_date(server, state):
    server.files["/w"] = saved(state)
    server.describe = lambda path, data: {"ETag": '"1"', "Last-Modified": formatdate(server.requests, usegmt=True)}
    assert_same(fx.read_state_dict(f"{server.url}/w"), state)


def test_downloaded_shards_come_from_one_save(server, state, monkeypatch):
    def save_again_after_the_first_shard(number):
        if number == 5:
            server.files |= {f"/m/{name}": data for name, data in sharded(negated(state)).items()}
        return "no ranges"

    monkeypatch.setattr("fluximport.storage.http.HttpFolder.readers", 1)
    server.files |= {f"/m/{name}": data for name, data in sharded(state).items()}
    server.fault = save_again_after_the_first_shard
    with pytest.raises(fx.CheckpointError, match=r"a 1\.safetensors: the file changed after it was opened"):
        fx.open_checkpoint(f"{server.url}/m/model.safetensors.index.json")


@pytest.mark.parametrize("path", ["/m", "/m/", "/m/model.safetensors.index.json"])
def test_shards_over_http(server, state, path):
    server.files |= {f"/m/{name}": data for name, data in sharded(state).items()}
    assert_same(fx.read_state_dict(server.url + path), state)


@pytest.fixture
def memory():
    system = fsspec.filesystem("memory")
    yield system
    system.rm("/bucket", recursive=True)


def test_any_fsspec_url(memory, state):
    memory.pipe({f"/bucket/m/{name}": data for name, data in sharded(state).items()})
    memory.pipe("/bucket/one/best.pt", saved(state))
    for path in ("m", "m/model.safetensors.index.json", "one", "one/best.pt"):
        assert_same(fx.read_state_dict(f"memory://bucket/{path}"), state)
    with pytest.raises(FileNotFoundError):
        fx.open_checkpoint("memory://bucket/absent")


@pytest.mark.parametrize("keep", [None, 100])
def test_a_replaced_file_of_any_store_is_an_error(memory, state, keep):
    memory.pipe("/bucket/w", safetensors.torch.save(state))
    with fx.open_checkpoint("memory://bucket/w") as checkpoint:
        memory.pipe("/bucket/w", safetensors.torch.save(negated(state))[:keep])
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["b"])


def test_chained_urls(memory, state, tmp_path):
    memory.pipe("/bucket/a.zip", zipped({"w.pt": saved(state)}, root=""))
    memory.pipe("/bucket/w.pt", saved(state))
    assert_same(fx.read_state_dict("zip://w.pt::memory://bucket/a.zip"), state)
    file, _ = locate("simplecache::memory://bucket/w.pt", {"simplecache": {"cache_storage": str(tmp_path)}})
    assert file.read(0, file.size) == saved(state)


def test_requests_overlap(memory, state, monkeypatch):
    memory.pipe("/bucket/w", safetensors.torch.save(state))
    together, cat_file = threading.Barrier(len(state)), memory.cat_file

    def wait_for_the_others(*arguments, **options):
        together.wait(30)
        return cat_file(*arguments, **options)

    with fx.open_checkpoint("memory://bucket/w") as checkpoint:
        monkeypatch.setattr(memory, "cat_file", wait_for_the_others)
        assert_same(fx.read_state_dict(checkpoint), state)


@pytest.mark.parametrize(("protocol", "package"), [("gs", "gcsfs"), ("s3", "s3fs"), ("https", "aiohttp")])
def test_a_missing_package_is_named(monkeypatch, protocol, package):
    def not_installed(url, **options):
        raise ImportError

    monkeypatch.setattr(fsspec.core, "url_to_fs", not_installed)
    with pytest.raises(fx.CheckpointError, match=f"pip install {package}"):
        fx.open_checkpoint(f"{protocol}://example.invalid/w")


def test_an_unknown_protocol():
    with pytest.raises(fx.CheckpointError, match="nowhere"):
        fx.open_checkpoint("nowhere://w")


@pytest.mark.parametrize("fault", [None, 403, 404, 500, "drop"])
def test_messages_leave_out_a_password_and_a_query(server, capsys, state, fault):
    server.files["/w"], server.fault = saved(state), lambda number: fault
    url = server.url.replace("://", "://me:secret@") + "/w?signature=secret"
    assert main(["inspect", url]) == (fault is not None)
    printed = "".join(capsys.readouterr())
    assert "/w" in printed
    assert "secret" not in printed


@pytest.mark.parametrize("status", [408, 429])
def test_two_client_errors_are_tried_again_with_waits_that_grow(server, monkeypatch, status):
    waits = []
    monkeypatch.undo()
    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=waits.append))
    server.fault = lambda number: status
    with pytest.raises(fx.CheckpointError, match="6 attempts"):
        fx.open_checkpoint(f"{server.url}/w")
    assert waits == sorted(set(waits))
    assert sum(waits) == pytest.approx(3, abs=0.5)


def test_a_login_goes_to_the_server_with_every_request(server, state, monkeypatch):
    def recording(self):
        logins.add(self.headers["Authorization"])
        answer(self)

    logins, answer = set(), server.RequestHandlerClass.do_GET
    monkeypatch.setattr(server.RequestHandlerClass, "do_GET", recording)
    server.files |= {f"/m/{name}": data for name, data in sharded(state).items()}
    assert_same(fx.read_state_dict(f"{server.url}/m", storage_options={"headers": {"Authorization": "mine"}}), state)
    assert logins == {"mine"}


def test_a_folder_on_a_server_that_answers_403_for_absent_files(server, state, monkeypatch):
    answer = server.RequestHandlerClass.answer
    monkeypatch.setattr(
        server.RequestHandlerClass,
        "answer",
        lambda self, status, *rest: answer(self, 403 if status == 404 else status, *rest),
    )
    with pytest.raises(fx.CheckpointError, match=r"403.*Authorization"):
        fx.open_checkpoint(f"{server.url}/m/")
    server.files |= {f"/m/{name}": data for name, data in sharded(state).items()}
    assert_same(fx.read_state_dict(f"{server.url}/m/", dequantize=True), state)
    del server.files["/m/b 1.safetensors"]
    with pytest.raises(fx.CheckpointError, match=r"b 1\.safetensors.*403"):
        fx.open_checkpoint(f"{server.url}/m/")


def test_a_failed_look_for_an_adapter_is_not_taken_for_its_absence(server, state, monkeypatch):
    answer = server.RequestHandlerClass.answer
    monkeypatch.setattr(
        server.RequestHandlerClass,
        "answer",
        lambda self, status, *rest: answer(self, 500 if "adapter" in self.path else status, *rest),
    )
    server.files["/m/model.safetensors"] = safetensors.torch.save(state)
    with pytest.raises(fx.CheckpointError, match=r"adapter_model.*500"):
        fx.open_checkpoint(f"{server.url}/m/")
