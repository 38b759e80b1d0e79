import gzip
import io
import pickle
import random
import struct
import zipfile

import flax.serialization
import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from fluximport.formats import limits
from tests.formats.builders import (
    Reduced,
    latent_file,
    members_of,
    quietly,
    safetensors_file,
    saved,
    tar_file,
    zipped,
)
from tests.formats.samples import PARSERS, read_everything, samples_for


def refused(path, message):
    with pytest.raises(fx.CheckpointError, match=message) as caught:
        fx.read_state_dict(path)
    assert str(path) in str(caught.value)
    assert str(caught.value).isprintable()


def npz():
    buffer = io.BytesIO()
    np.savez(buffer, a=np.ones(1))
    return buffer.getvalue()


NO_CHECKPOINTS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n",
    "HTML page": b"\n<!DOCTYPE html><html><title>404</title>",
    "XML page": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
    "empty": b"",
    "zeros": bytes(4096),
    "ONNX": b"\x08\x08\x12\x07pytorch\x1a\x052.1.0:\x10",
    "GGUF": b"GGUF\x03\0\0\0" + bytes(16),
    "Flax msgpack": flax.serialization.msgpack_serialize({"params": {"w": np.ones(2)}}),
    "Decompress": gzip.compress(b"data"),
    "npz": npz(),
    "no data.pkl": zipped({"notes.txt": b""}),
    "torch.export": zipped({"archive_format": b"pt2"}),
    "before PyTorch 1.3": zipped({"model.json": b"{}"}),
    "no weight_map": b'{"error": "Entry not found"}',
    "starts with b'Entry not found": b"Entry not found",
    "unzipped checkpoint": members_of(saved(torch.ones(1)))["data.pkl"],
    "protocol 0": saved(torch.ones(1), protocol=0),
}


@pytest.mark.parametrize("cause", NO_CHECKPOINTS)
def test_everyday_causes_are_named(write, cause):
    refused(write(NO_CHECKPOINTS[cause]), cause)


@pytest.mark.parametrize("container", ["zip", "legacy", "safetensors", "latent", "tar", "pickle"])
def test_a_cut_off_download_gives_both_sizes(write, container):
    state = {"w": torch.ones(3000)}
    data = {
        "zip": lambda: saved(state),
        "legacy": lambda: saved(state, legacy=True),
        "safetensors": lambda: safetensors.torch.save(state),
        "latent": lambda: latent_file((3000,), "float32", bytes(12000)),
        "tar": lambda: tar_file().rstrip(b"\0"),
        "pickle": lambda: pickle.dumps(np.ones(3000)),
    }[container]()
    needed = len(data) if container in ("legacy", "safetensors", "latent") else r"\d+"
    refused(write(data[:3000]), f"cut short: it has 3000 bytes and needs at least {needed}")
    for size in [*range(1, 40), *range(40, len(data), 397), len(data) - 1]:
        refused(write(data[:size]), ".")


def entry(dtype="F32", shape=(1,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("header", "size", "message"),
    [
        ({"a": entry(), "b": entry()}, 4, "overlaps"),
        ({"a": entry(offsets=(4, 8))}, 8, "gap"),
        ({"a": entry()}, 5, "accounts for only"),
        ({"a\x1b[2J": entry(shape=(2,))}, 4, "takes 8 bytes"),
        ({"a": entry(shape=(-1, -1))}, 4, "non-negative"),
        ({"a": entry(shape=(True,))}, 4, "non-negative"),
        ({"a": entry(), "b": entry(shape=(True,), offsets=(4, 8))}, 8, "b: a tensor's shape"),
        ({"a": entry(), "b": entry(offsets=(4, 12))}, 12, "b: F32.* takes 4 bytes"),
        ({"a": entry(dtype=["F32"])}, 4, "dtype is not text"),
        ({"a": entry(shape=(0, 1 << 62), offsets=(0, 0))}, 0, "too large"),
        ({"a": entry(offsets=(4, 0))}, 4, "a beginning and an end"),
        ({"a": 1}, 0, "needs a dtype"),
        ({"__metadata__": {"a": 1}}, 0, "text to text"),
        (b'{"a":{"dtype":"F32"},"a":{"dtype":"I32"}}', 4, "duplicate name 'a'"),
        (b"{}\0\0", 0, "not valid JSON"),
        (b'{"a":' + b"[" * 100_000, 0, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_safetensors_headers_are_checked(write, header, size, message):
    refused(write(safetensors_file(header, bytes(size))), message)


def view_of_four(offset, shape, strides):
    with quietly():
        storage = torch.ones(4).storage()
    return Reduced(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, False, None)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "view",
    [(1, (4,), (1,)), (0, (3,), (2,)), (4, (), ()), (-1, (1,), (1,)), (3, (2,), (-1,)), (0, (2, 2), (1,))],
    ids=str,
)
def test_a_view_must_lie_inside_its_storage(write, view, legacy):
    refused(write(saved({"w": view_of_four(*view), "next": torch.ones(99)}, legacy=legacy)), "w: a tensor")


def test_storages_must_be_there_and_of_their_size(write):
    members = members_of(saved({"w": torch.ones(4)}))
    refused(write(zipped(members | {"data/0": bytes(15)})), "should have 16 bytes, but the zip holds 15")
    del members["data/0"]
    refused(write(zipped(members)), "data/0 is missing")
    legacy = saved({"w": torch.ones(4)}, legacy=True)
    refused(write(legacy[:-24] + struct.pack("<q", 3) + legacy[-16:]), "should have 4 elements")


def test_a_deflated_member_must_have_its_declared_size(write):
    members = members_of(saved({"w": torch.ones(4)})) | {"data/0": b"\1" * 100_000}
    data = zipped(members, compression=zipfile.ZIP_DEFLATED)
    refused(write(data.replace(struct.pack("<I", 100_000), struct.pack("<I", 16))), "does not inflate to its 16")


def doubled(node, times):
    for _ in range(times):
        node = [node, node]
    return node


BOMBS = {
    "zero strides": (lambda: saved({"w": torch.ones(1).expand(1 << 20, 1 << 20)}), "expand"),
    "sparse": (lambda: saved({"w": torch.empty(1 << 20, 1 << 20, layout=torch.sparse_coo)}), "expand"),
    "one tensor many times": (lambda: saved([torch.ones(1 << 16)] * 10_000), "expand"),
    "one list many times": (lambda: saved(doubled([1] * 100, 60)), "referenced too many times"),
    "one text many times": (lambda: saved(["x" * 4000] * 100_000), "text expand past"),
    "nesting": (lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "nesting passes"),
    "long string": (lambda: b"\x80\x04\x8e" + struct.pack("<Q", 1 << 50), "cut short"),
    "long integer": (lambda: b"\x80\x02\x8b\xff\xff\xff\x7f", "integer"),
    "header length": (lambda: struct.pack("<Q", 1 << 40) + b"{}", "limit"),
    "JSON objects": (lambda: safetensors_file(b'{"a":[' + b"[]," * 5_000_000 + b"[]]}"), "limit"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_small_files_cannot_ask_for_much(write, name):
    make, message = BOMBS[name]
    with quietly():
        path = write(make())
    refused(path, message)


def test_what_would_be_costly_in_pythons_own_unpickler(write):
    huge_memo_index = b"\x80\x02}r\xff\xff\xff\xff."
    key_of_2_to_the_99_tuples = b"\x80\x02})" + b"2\x86" * 99 + b"Ns."
    cycle = b"\x80\x02]q\x00h\x00a."
    for data, extras in [
        (huge_memo_index, {}),
        (key_of_2_to_the_99_tuples, {"<key 0>": None}),
        (cycle, {0: "<cycle>"}),
    ]:
        assert fx.open_checkpoint(write(data)).extras == extras


@pytest.mark.parametrize(
    ("limit", "data"),
    [
        ("PICKLE_STEPS", b"\x80\x02" + b"N0" * 1000 + b"N."),
        ("OBJECTS", b"\x80\x02" + b"]0" * 2000 + b"N."),
        ("CONTAINERS", pickle.dumps([[] for _ in range(2000)])),
        ("ITEMS", pickle.dumps([None] * 2000)),
        ("TEXT_BYTES", pickle.dumps([str(n) for n in range(1000)])),
        ("TEXT_BYTES", zipped({"data.pkl": b"N" * 2000}, compression=zipfile.ZIP_DEFLATED)),
        ("HEADER_BYTES", zipped({str(n): b"" for n in range(100)})),
        ("HEADER_BYTES", b'{"weight_map": {}}' + b" " * 1000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_enforced(write, monkeypatch, limit, data):
    monkeypatch.setattr(limits, limit, 1000)
    refused(write(data), "limit of 1000")


def test_deflate_counts_as_expansion_and_the_rest_stays_usable(write, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_BYTES", 1000)
    members = members_of(saved({"small_view": torch.zeros(1 << 20)[:1], "fine": torch.ones(1)}))
    with fx.open_checkpoint(write(zipped(members, compression=zipfile.ZIP_DEFLATED))) as checkpoint:
        assert "expand" in checkpoint["small_view"].problem
        assert checkpoint["fine"][0] == 1


@pytest.mark.parametrize("parser", PARSERS)
def test_mutated_files_raise_nothing_but_checkpoint_errors(tmp_path, monkeypatch, parser):
    monkeypatch.setattr(limits, "EXPANSION_BYTES", 1 << 24)
    path, generator = tmp_path / "input", random.Random(0)
    samples = samples_for(parser, tmp_path)
    for sample in samples:
        path.write_bytes(sample)
        fx.open_checkpoint(path, verify=True).close()
    for _ in range(400):
        data = bytearray(generator.choice(samples))
        for _ in range(generator.randint(1, 3)):
            at, width = generator.randrange(len(data)), generator.choice([1, 1, 4])
            data[at : at + width] = generator.choice([generator.randbytes(width), b"\xff" * width, bytes(width)])
        path.unlink()
        path.write_bytes(data)
        read_everything(path)


def test_the_limits_on_rank_and_integers_are_where_the_manual_says(write):
    assert fx.read_state_dict(write(saved(torch.ones([1] * 32))))["tensor"].ndim == 32
    refused(write(saved(torch.ones([1] * 33))), "32")
    refused(write(safetensors_file({"a": entry(shape=[1] * 33)}, bytes(4))), "32")
    assert fx.open_checkpoint(write(saved({"n": 1 << 8190}))).extras == {"n": 1 << 8190}
    refused(write(saved({"n": 1 << 8192})), "integer")
