import collections
import errno
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import fluximport as fx
from fluximport.formats import dtypes, torch_writer
from fluximport.formats.safetensors_writer import write_safetensors, write_safetensors_shards
from fluximport.formats.torch_writer import write_torch_zip
from tests.formats.builders import assert_same, quietly, tensor_bytes


def sample(names):
    with quietly():
        state = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)).T for name in names}
    return state | {"scalar é": torch.tensor(1.5), "empty": torch.ones(2, 0)}


def assert_equal_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape)
        assert tensor_bytes(found[name]) == tensor_bytes(tensor), name


@pytest.fixture
def pairs():
    return {"f4": torch.randint(256, (3, 20)).byte().view(torch.float4_e2m1fn_x2)}


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr("fluximport.formats.tensor_bytes._SLAB_BYTES", 16)


def test_the_safetensors_library_reads_what_we_write(tmp_path, pairs):
    state = sample(name for code, name in dtypes.SAFETENSORS.items() if code != "F4") | pairs
    tensors, counts = fx.open_checkpoint(state), []
    write_safetensors(tmp_path / "a", tensors, metadata={"format": "pt"}, advance=counts.append)
    assert_equal_tensors(safetensors.torch.load_file(tmp_path / "a"), state)
    with safetensors.safe_open(tmp_path / "a", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    assert list(fx.read_state_dict(tmp_path / "a")) == list(state)
    assert sum(counts) == sum(tensor.nbytes for tensor in tensors.values())
    assert sorted(counts)[-2] <= 16


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("zip64_from", [0, 1 << 30])
def test_pytorch_loads_what_we_write(tmp_path, monkeypatch, pairs, mmap, zip64_from):
    monkeypatch.setattr(torch_writer, "_ZIP64_FROM", zip64_from)
    state = sample(name for name in dtypes.TORCH_NAMES if dtypes.from_torch(name) is not None) | pairs
    state["tied"] = state["float32"]
    tensors, counts = fx.open_checkpoint(state), []
    write_torch_zip(tmp_path / "a", tensors, advance=counts.append)
    with quietly():
        loaded = torch.load(tmp_path / "a", weights_only=True, mmap=mmap)
        assert_equal_tensors(loaded, state)
    assert type(loaded) is collections.OrderedDict
    assert list(loaded) == list(state)
    assert loaded["tied"].data_ptr() == loaded["float32"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert sum(counts) == sum(tensor.nbytes for tensor in tensors.values())
    with zipfile.ZipFile(tmp_path / "a") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize(
    ("writer", "source", "message"),
    [
        (write_safetensors, {"w": np.ones(1, np.complex128)}, "w is complex128"),
        (write_safetensors, {"__metadata__": np.ones(1)}, "reserves"),
        (write_torch_zip, {"w": np.ones(1, ml_dtypes.int4)}, "w is int4"),
        (write_torch_zip, {"w": np.ones(3, "float4_e2m1fn")}, "odd"),
        (write_torch_zip, {"w": torch.empty(1, device="meta")}, "meta"),
        (write_torch_zip, {"\udc80": np.ones(1)}, "Unicode"),
    ],
)
def test_what_a_container_cannot_hold(tmp_path, writer, source, message):
    with pytest.raises(fx.CheckpointError, match=message):
        writer(tmp_path / "a", fx.open_checkpoint(source))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("writer", [write_safetensors, write_torch_zip])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_write_leaves_the_old_file(tmp_path, writer, fault):
    def fail(count):
        raise fault

    writer(tmp_path / "a", filled(1))
    old = (tmp_path / "a").read_bytes()
    with pytest.raises(fx.CheckpointError if isinstance(fault, OSError) else KeyboardInterrupt) as caught:
        writer(tmp_path / "a", fx.open_checkpoint({"w": np.ones(9)}), advance=fail)
    assert isinstance(fault, KeyboardInterrupt) or f"{tmp_path / 'a'}: cannot write it (No space" in str(caught.value)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", old)]


def test_a_file_can_be_rewritten_from_itself(tmp_path):
    state = sample(["float32"])
    torch.save(state, tmp_path / "a")
    with fx.open_checkpoint(tmp_path / "a") as checkpoint:
        write_safetensors(tmp_path / "a", checkpoint)
    assert_same(fx.read_state_dict(tmp_path / "a"), state)


def filled(value):
    return fx.open_checkpoint({name: np.full(2, value, np.float32) for name in "abcd"})


def test_shards_replace_the_old_weights_and_nothing_else(tmp_path):
    folder = tmp_path / "model"
    write_safetensors_shards(folder, filled(0), max_shard_bytes=8)
    (folder / "config.json").touch()
    write_safetensors_shards(folder, filled(1), max_shard_bytes=99)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
    write_safetensors_shards(folder, filled(2), max_shard_bytes=16)
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    index = "model.safetensors.index.json"
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", first, second, index]
    assert json.loads((folder / index).read_text()) == {
        "metadata": {"total_size": 32},
        "weight_map": {"a": first, "b": first, "c": second, "d": second},
    }
    assert safetensors.torch.load_file(folder / second)["d"].tolist() == [2, 2]
