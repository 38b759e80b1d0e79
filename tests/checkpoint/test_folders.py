import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from tests.formats.builders import assert_same

SAVERS = {"model.safetensors": safetensors.torch.save_file, "pytorch_model.bin": torch.save}


def write_shards(folder, count=2, base="model.safetensors"):
    state = {f"module.w{n}": torch.randn(2, 3) for n in range(count)}
    homes = {name: base.replace(".", f"-{n + 1:05d}-of-{count:05d}.") for n, name in enumerate(state)}
    for name, member in homes.items():
        SAVERS[base]({name: state[name]}, folder / member)
    (folder / f"{base}.index.json").write_text(json.dumps({"weight_map": homes}))
    return {name.removeprefix("module."): tensor for name, tensor in state.items()}


@pytest.mark.parametrize("base", SAVERS)
def test_shards_by_their_folder_or_their_index(tmp_path, base):
    state = write_shards(tmp_path, base=base)
    torch.save({"lr": 1}, tmp_path / "training_args.bin")
    assert_same(fx.read_state_dict(tmp_path), state)
    assert_same(fx.read_state_dict(tmp_path / f"{base}.index.json"), state)


@pytest.mark.parametrize(
    ("winner", "others"),
    [
        ("model.safetensors", ["pytorch_model.bin", "training_args.bin", "adapter_model.safetensors"]),
        ("pytorch_model.bin", ["optimizer.pt", "adapter_model.safetensors"]),
        ("best.safetensors", ["best.pt", "._best.safetensors"]),
        ("best.pth.tar", ["training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "a.json"]),
        ("checkpoint", []),
    ],
)
def test_which_file_stands_for_a_folder(tmp_path, winner, others):
    for name in (winner, *others):
        torch.save({name: torch.ones(1)}, tmp_path / f"{name}.new")
        (tmp_path / f"{name}.new").rename(tmp_path / name)
    assert list(fx.read_state_dict(tmp_path)) == [winner]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["a.pt", "b.pt"], "several weight files: a.pt, b.pt"),
        (["model-00001-of-00002.safetensors"], "index.*is missing"),
        (["config.json", "flax_model.msgpack", "tf_model.h5"], "no PyTorch or safetensors.*flax_model"),
        (["__0_0.distcp"], ".metadata is missing"),
        ([], "no PyTorch or safetensors"),
    ],
)
def test_folders_that_do_not_say_which_file(tmp_path, members, message):
    for name in members:
        (tmp_path / name).touch()
    with pytest.raises(fx.CheckpointError, match=message):
        fx.open_checkpoint(tmp_path)


def test_a_hub_cache_folder_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    state = write_shards(snapshot)
    for number, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../../blobs/{number}")
    assert_same(fx.read_state_dict(snapshot), state)
    assert_same(fx.read_state_dict(snapshot / "model.safetensors.index.json"), state)


def test_faults_among_shards(tmp_path):
    write_shards(tmp_path)
    second = tmp_path / "model-00002-of-00002.safetensors"
    second.write_bytes(second.read_bytes()[:-1])
    with pytest.raises(fx.CheckpointError, match=f"{second.name}: the file is cut short"):
        fx.open_checkpoint(tmp_path)
    safetensors.torch.save_file({"other": torch.ones(1)}, second)
    with pytest.raises(fx.CheckpointError, match=f"puts module.w1 in {second.name}"):
        fx.open_checkpoint(tmp_path)
    second.unlink()
    with pytest.raises(fx.CheckpointError, match=f"{second.name} is missing"):
        fx.open_checkpoint(tmp_path)


@pytest.mark.parametrize("member", ["../outside", "a/../../outside", "{root}/outside", "..\\outside", "a\0"])
def test_a_shard_name_cannot_leave_its_folder(tmp_path, member):
    torch.save({"w": torch.ones(1)}, tmp_path / "outside")
    (tmp_path / "model/a").mkdir(parents=True)
    index = tmp_path / "model/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": member.format(root=tmp_path)}}))
    with pytest.raises(fx.CheckpointError, match="outside its folder"):
        fx.open_checkpoint(index)


def test_a_thousand_shards_hold_few_files_open(tmp_path):
    state = write_shards(tmp_path, 1000)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with fx.open_checkpoint(tmp_path) as checkpoint:
        assert len(os.listdir("/dev/fd")) - before <= 64  # noqa: PTH208
        assert_same(checkpoint, state)
        safetensors.torch.save_file({"module.w999": torch.zeros(2, 3)}, tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "model-01000-of-01000.safetensors")
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["w999"])
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208
