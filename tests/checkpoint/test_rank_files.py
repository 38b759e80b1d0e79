"""A save with one file for each rank opens as one checkpoint, or not at all."""

import contextlib
import json
import math

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import HuggingFaceStorageWriter, save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import fluximport as fx
from tests.formats.builders import assert_same, quietly


@contextlib.contextmanager
def as_rank(rank, mesh_shape):
    dist.init_process_group("fake", rank=rank, world_size=math.prod(mesh_shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", mesh_shape, mesh_dim_names=tuple("ab"[: len(mesh_shape)]))
    finally:
        dist.destroy_process_group()


def save_ranks(folder, mesh_shape, state_for):
    count = math.prod(mesh_shape)
    for rank in range(count):
        with as_rank(rank, mesh_shape) as mesh:
            torch.save(state_for(mesh), folder / f"model_world_size_{count}_rank_{rank}.pt")
        torch.save({"step": rank}, folder / f"optim_world_size_{count}_rank_{rank}.pt")


def cut(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


@pytest.mark.parametrize(
    ("mesh_shape", "placements"),
    [((11,), [Shard(0)]), ((2, 2), [Replicate(), Shard(0)]), ((2, 3), [Shard(1), Shard(0)])],
    ids=str,
)
def test_fsdp_ranks_open_as_one(tmp_path, mesh_shape, placements):
    state = {"uneven": torch.randn(13, 5), "one_row": torch.randn(1, 4).bfloat16()}
    whole = state | {"tied": state["uneven"], "buffer": torch.arange(3)}

    def state_for(mesh):
        shards = {name: cut(tensor, mesh, *placements) for name, tensor in state.items()}
        return shards | {"tied": shards["uneven"].detach(), "buffer": whole["buffer"]}

    save_ranks(tmp_path, mesh_shape, state_for)
    last = tmp_path / f"model_world_size_{math.prod(mesh_shape)}_rank_{math.prod(mesh_shape) - 1}.pt"
    for source in (tmp_path, last):
        with fx.open_checkpoint(source) as checkpoint:
            assert_same(checkpoint, whole)
            assert checkpoint["tied"].identity == checkpoint["uneven"].identity
    last.unlink()
    with pytest.raises(fx.CheckpointError, match=f"{last.name} is missing"):
        fx.open_checkpoint(tmp_path)


def test_fsdp_ranks_that_do_not_give_a_whole_tensor(tmp_path):
    def state_for(mesh):
        own = torch.full((2,), float(mesh.get_rank()))
        return {
            "sum.w": DTensor.from_local(own, mesh, [Partial(), Shard(0)]),
            "twice.w": cut(torch.arange(8.0), mesh, Shard(0), Shard(0)),
            "submesh.w": DTensor.from_local(own, mesh["b"], [Shard(0)]),
            "plain.w": own,
        }

    save_ranks(tmp_path, (2, 2), state_for)
    for module, message in {"sum": "partial sum", "twice": "shard", "submesh": "differs", "plain": "parts="}.items():
        with pytest.raises(fx.CheckpointError, match=message):
            fx.read_state_dict(tmp_path, select=module)
    assert fx.read_state_dict(tmp_path, select="plain", parts={"plain.w": 0})["w"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]


def dcp_files(whole):
    """Three ranks, of which the first has two files."""
    slices = {
        "shard-00001-model-00001-of-00002": {"rows": (whole["rows"][:2], [0, 0]), "scalar": (whole["scalar"], [])},
        "shard-00001-model-00002-of-00002": {"columns": (whole["columns"][:, :1], [0, 0])},
        "shard-00002-model-00001-of-00002": {"rows": (whole["rows"][2:4], [2, 0])},
        "shard-00003-model-00001-of-00002": {"rows": (whole["rows"][4:], [4, 0])},
        "shard-00003-model-00002-of-00002": {"columns": (whole["columns"][:, 1:], [0, 1])},
    }
    files = {}
    for stem, held in slices.items():
        info = json.dumps({name: {"saved_offsets": corner} for name, (_, corner) in held.items()})
        tensors = {name: tensor.contiguous() for name, (tensor, _) in held.items()}
        files[f"{stem}.safetensors"] = safetensors.torch.save(tensors, {"DCP_SHARDING_INFO": info})
    return files


@pytest.fixture
def whole():
    return {"columns": torch.randn(2, 3), "rows": torch.randn(5, 3), "scalar": torch.tensor(2.0)}


def test_dcp_safetensors_open_as_one(tmp_path, server, whole):
    files = dcp_files(whole)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        server.files[f"/m/{name}"] = data
    for source in (tmp_path, *(tmp_path / name for name in files), f"{server.url}/m/{name}"):
        assert_same(dict(sorted(fx.read_state_dict(source).items())), whole)


@pytest.mark.parametrize(("kept", "message"), [("13", "leave a gap"), ("23", "leave a gap"), ("1", "other ranks")])
def test_dcp_safetensors_with_a_rank_missing(tmp_path, whole, kept, message):
    for name, data in dcp_files(whole).items():
        if name[10] in kept:
            (tmp_path / name).write_bytes(data)
    with pytest.raises(fx.CheckpointError, match=message):
        fx.open_checkpoint(tmp_path)


def test_a_renamed_slice_is_refused(write, whole):
    with pytest.raises(fx.CheckpointError, match="only one rank's slice of rows"):
        fx.open_checkpoint(write(dcp_files(whole)["shard-00002-model-00001-of-00002.safetensors"]))


def test_what_pytorchs_own_writer_saves(tmp_path, whole):
    with quietly():
        save(dict(whole), storage_writer=HuggingFaceStorageWriter(str(tmp_path / "one")), no_dist=True)
        for rank in range(2):
            writer = HuggingFaceStorageWriter(str(tmp_path / "two"), save_distributed=True)
            with as_rank(rank, (2,)) as mesh:
                planner = torch.distributed.checkpoint.DefaultSavePlanner()
                planner.set_up_planner({"rows": cut(whole["rows"], mesh, Shard(0))})
                (tmp_path / "two").mkdir(exist_ok=True)
                plans = writer.prepare_global_plan([planner.create_local_plan()] * 2)
                writer.write_data(plans[rank], planner).wait()
    assert_same(dict(sorted(fx.read_state_dict(tmp_path / "one").items())), whole)
    assert_same(fx.read_state_dict(tmp_path / "two"), {"rows": whole["rows"]})
