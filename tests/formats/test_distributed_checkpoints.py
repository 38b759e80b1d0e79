import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import fluximport as fx
from fluximport.checkpoint import read_tree
from fluximport.formats import limits
from fluximport.formats.torch.chunks import Chunk, assemble
from fluximport.tensors import from_array
from tests.formats.builders import assert_same, quietly

RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

rank, folder = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
whole = torch.load(f"{folder}/whole.pt")
placements = {"rows": Shard(0), "columns": Shard(1), "one_row": Shard(0), "copied": Replicate()}
state = {name: distribute_tensor(whole[name], mesh, [place]) for name, place in placements.items()}
dcp.save({"model": state, "epoch": 3}, checkpoint_id=f"{folder}/together")
dcp.save({"model": state, "epoch": 3}, checkpoint_id=f"{folder}/apart", use_collectives=False)
state["partial"] = DTensor.from_local(torch.ones(2), mesh, [Partial()])
torch.save(state, f"{folder}/rank{rank}.pt")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.manual_seed(0)
    whole = {
        "rows": torch.randn(5, 5),
        "columns": torch.randn(5, 5).bfloat16(),
        "one_row": torch.randn(1, 3),
        "copied": torch.randn(4),
    }
    torch.save(whole, folder / "whole.pt")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(n), folder], env=environment) for n in (0, 1)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder, whole


@pytest.mark.parametrize("name", ["together", "apart"])
def test_chunks_from_two_ranks(two_ranks, name):
    folder, whole = two_ranks
    with fx.open_checkpoint(folder / name, verify=name == "apart") as checkpoint:
        assert_same(checkpoint, whole)
        assert checkpoint.extras == {"epoch": 3}
        np.testing.assert_array_equal(checkpoint["rows"][2:4, 1], whole["rows"][2:4, 1].numpy())


def test_one_ranks_dtensors_are_read_only_where_whole(two_ranks):
    folder, whole = two_ranks
    with fx.open_checkpoint(folder / "rank1.pt") as checkpoint:
        assert checkpoint["rows"].shape == (5, 5)
        assert_same({"copied": checkpoint["copied"]}, {"copied": whole["copied"]})
        for name in ("rows", "one_row", "partial"):
            with pytest.raises(fx.CheckpointError, match=f"cannot read {name}: it is a DTensor"):
                np.asarray(checkpoint[name])


@pytest.fixture
def saved_alone(tmp_path):
    model = {"module.a.w": torch.randn(3, 4).T, "module.n": torch.tensor(2), "module.e": torch.ones(0, 2)}
    with quietly():
        dcp.save({"model": model, "groups": [{"lr": 0.1, "t": torch.ones(1)}]}, checkpoint_id=tmp_path, no_dist=True)
    return {name.removeprefix("module."): tensor for name, tensor in model.items()}


def test_the_nesting_comes_back(tmp_path, saved_alone):
    assert_same(fx.read_state_dict(tmp_path), saved_alone)
    with read_tree(tmp_path) as tree:
        assert [group["lr"] for group in tree["groups"]] == [0.1]


def test_the_metadata_may_be_larger_than_other_pickles(tmp_path, saved_alone, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_STEPS", 200)
    assert_same(fx.read_state_dict(tmp_path), saved_alone)
    with pytest.raises(fx.CheckpointError, match="limit of 200 instructions"):
        fx.open_checkpoint((tmp_path / ".metadata").rename(tmp_path / "other"))


def test_faults_in_the_folder(tmp_path, saved_alone):
    data, original = tmp_path / "__0_0.distcp", (tmp_path / ".metadata").read_bytes()
    with pytest.raises(fx.CheckpointError, match="open its folder"):
        fx.open_checkpoint(data)
    for field, value, message in [
        ("relative_path", "../__0_0.distcp", "outside its folder"),
        ("relative_path", "__1_0.distcp", "__1_0.distcp is missing"),
        ("length", 1 << 40, "cut short"),
        ("transform_descriptors", ["stream.zstd/1"], "zstd"),
    ]:
        metadata = pickle.loads(original)
        for place in metadata.storage_data.values():
            setattr(place, field, value)
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
        with pytest.raises(fx.CheckpointError, match=message):
            fx.read_state_dict(tmp_path)


@pytest.mark.parametrize(
    ("boxes", "covers"),
    [
        ([(0, 2, 0, 2), (2, 4, 2, 4), (0, 2, 2, 4), (2, 4, 0, 2)], True),
        ([(0, 1, 0, 2), (1, 4, 0, 2), (0, 3, 2, 4), (3, 4, 2, 4)], True),
        ([(0, 2, 0, 4), (3, 4, 0, 4)], False),
        ([(0, 3, 0, 4), (2, 4, 0, 4)], False),
        ([(1, 2, 0, 4), (2, 4, 0, 4)], False),
        ([(0, 2, 0, 4), (2, 4, 0, 3)], False),
        ([], False),
    ],
)
def test_chunks_must_cover_the_tensor_exactly(boxes, covers):
    whole = np.arange(16).reshape(4, 4)
    chunks = [Chunk((top, left), from_array(whole[top:bottom, left:right])) for top, bottom, left, right in boxes]
    result = assemble(chunks, whole.shape, whole.dtype)
    assert np.array_equal(result, whole) if covers else result is None


def test_the_number_of_chunks_is_limited(tmp_path, saved_alone, monkeypatch):
    monkeypatch.setattr(limits, "CHUNKS", 1)
    with pytest.raises(fx.CheckpointError, match="chunks"):
        fx.open_checkpoint(tmp_path)


def test_safetensors_inside_are_refused(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    with quietly():
        dcp.save({"w": torch.ones(2)}, storage_writer=writer, no_dist=True)
    with pytest.raises(fx.CheckpointError):
        fx.read_state_dict(tmp_path)


def test_chunks_saved_as_safetensors_are_not_called_cut_short(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    with quietly():
        dcp.save({"w": torch.ones(4)}, storage_writer=writer, no_dist=True)
    with pytest.raises(fx.CheckpointError, match="saved as safetensors"):
        fx.read_state_dict(tmp_path)
