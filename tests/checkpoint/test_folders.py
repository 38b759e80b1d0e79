import json
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from fluximport.storage.local import LocalFolder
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
        ("model.safetensors", ["pytorch_model.bin", "training_args.bin"]),
        ("pytorch_model.bin", ["optimizer.pt"]),
        ("adapter_model.safetensors", ["optimizer.pt"]),
        ("latest", []),
        ("best.pt", ["latest"]),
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
        (["consolidated.00.pth", "consolidated.01.pth"], "tensor-parallel parts.*parts="),
        (["m.a-00001-of-00002.bin", "m.bin.index.a.json", "m.bin.index.b.json"], r"several.*index\.a.*index\.b"),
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


def test_local_shards_come_from_one_save(tmp_path, monkeypatch):
    (new := tmp_path / "new").mkdir()
    write_shards(tmp_path)
    write_shards(new)
    open_member = LocalFolder.open

    def save_again_before_the_second_shard(folder, member):
        for path in new.iterdir() if "00002-of" in member else ():
            path.replace(tmp_path / path.name)
        return open_member(folder, member)

    monkeypatch.setattr(LocalFolder, "open", save_again_before_the_second_shard)
    with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
        fx.open_checkpoint(tmp_path)


@pytest.mark.parametrize("adapter", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_a_model_needs_a_choice(tmp_path, adapter):
    safetensors.torch.save_file({"lora": torch.ones(1)}, tmp_path / adapter)
    assert list(fx.read_state_dict(tmp_path)) == ["lora"]
    state = write_shards(tmp_path)
    with pytest.raises(fx.CheckpointError, match=r"both a model and an adapter.*adapter=False"):
        fx.open_checkpoint(tmp_path)
    assert_same(fx.read_state_dict(tmp_path, adapter=False), state)
    assert_same(fx.read_state_dict(tmp_path / "model.safetensors.index.json"), state)


@pytest.mark.parametrize("base", SAVERS)
def test_a_single_file_beside_shards(tmp_path, base):
    shards, single = write_shards(tmp_path, base=base), {"w0": torch.zeros(2, 3)}
    SAVERS[base](single, tmp_path / base)
    index = tmp_path / f"{base}.index.json"
    with pytest.raises(fx.CheckpointError, match=f"two models: {base}, and the shards"):
        fx.open_checkpoint(tmp_path)
    assert_same(fx.read_state_dict(index), shards)
    # transformers deletes the shards of an earlier save, and leaves their index.
    for shard in tmp_path.glob("*-of-*"):
        shard.unlink()
    assert_same(fx.read_state_dict(tmp_path), single)


def test_an_index_that_lists_the_single_file_or_is_being_switched(tmp_path):
    first, second = {"a": torch.ones(2)}, {"b": torch.zeros(2)}
    safetensors.torch.save_file(first, tmp_path / "model.safetensors")
    safetensors.torch.save_file(second, tmp_path / "extra.safetensors")
    for index, wanted in [
        ({"weight_map": {"a": "model.safetensors"}}, first),
        ({"weight_map": {"a": "model.safetensors", "b": "extra.safetensors"}}, first | second),
        ({"weight_map": {"b": "extra.safetensors"}, "metadata": {"switching": True}}, first),
    ]:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        assert_same(fx.read_state_dict(tmp_path), wanted)


def test_a_dangling_link_is_an_absent_file(tmp_path):
    state = write_shards(tmp_path)
    for name in ("model.safetensors", "adapter_model.bin", "pytorch_model.bin"):
        (tmp_path / name).symlink_to("nowhere")
    assert_same(fx.read_state_dict(tmp_path), state)


def test_a_stale_index_names_the_shards_that_are_there(tmp_path):
    write_shards(tmp_path, 3)
    stale = (index := tmp_path / "model.safetensors.index.json").read_text()
    for shard in tmp_path.glob("*-of-*"):
        shard.unlink()
    state = write_shards(tmp_path, 2)
    index.write_text(stale)
    with pytest.raises(fx.CheckpointError, match=r"00003\.safetensors is missing.*00001-of-00002.*delete the index"):
        fx.open_checkpoint(tmp_path)
    index.unlink()
    assert_same(fx.read_state_dict(tmp_path), state)


@pytest.mark.parametrize("names", [("model.safetensors", "pytorch_model.bin"), ("best.safetensors", "last.pt")])
def test_two_formats_must_hold_the_same_model(tmp_path, names):
    state = {"body": torch.randn(9, 200), "head": torch.randn(3), "step": torch.tensor(1)}
    safetensors.torch.save_file(state, tmp_path / names[0])
    for same in (state, {"state_dict": state | {"body": state["body"].bfloat16(), "buffer": torch.ones(1)}}):
        torch.save(same, tmp_path / names[1])
        assert_same(dict(sorted(fx.read_state_dict(tmp_path).items())), state)
    for head in (state["head"] * 1.0001, torch.ones(4)):
        torch.save(state | {"head": head}, tmp_path / names[1])
        with pytest.raises(fx.CheckpointError, match=f"two models: {names[0]} and {names[1]} differ in head"):
            fx.open_checkpoint(tmp_path)
    (tmp_path / names[1]).write_text("version https://git-lfs.github.com/spec/v1")
    assert len(fx.read_state_dict(tmp_path)) == 3


def test_a_variant_that_transformers_wrote(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(
        GPT2Config(vocab_size=8, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    )
    model.half().save_pretrained(tmp_path, variant="fp16", max_shard_size=600)
    assert (tmp_path / "model.safetensors.index.fp16.json").exists()
    assert_same(dict(sorted(fx.read_state_dict(tmp_path).items())), dict(sorted(model.state_dict().items())))


@pytest.mark.parametrize("spelling", ["index.fp16", "fp16.index"])
@pytest.mark.parametrize("ending", ["safetensors", "bin"])
@pytest.mark.slow
def test_a_variant_that_diffusers_wrote(tmp_path, spelling, ending):
    from diffusers.models import PriorTransformer

    model = PriorTransformer(1, 4, 1, 4, 2, 2).half()
    model.save_pretrained(tmp_path, variant="fp16", max_shard_size=400, safe_serialization=ending != "bin")
    (index,) = tmp_path.glob("*index*")
    index.rename(tmp_path / f"diffusion_pytorch_model.{ending}.{spelling}.json")
    assert_same(dict(sorted(fx.read_state_dict(tmp_path).items())), dict(sorted(model.state_dict().items())))


def deepspeed_step(folder, state, names=("mp_rank_00_model_states.pt",), **extras):
    folder.mkdir()
    for name in names:
        torch.save({"module": state, "optimizer": None, "ds_version": "0.18.0"} | extras, folder / name)
    torch.save({"optimizer_state_dict": {}}, folder / "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    (folder.parent / "latest").write_text(folder.name)
    (folder.parent / "zero_to_fp32.py").touch()


def test_deepspeed_says_which_step_is_the_latest(tmp_path):
    deepspeed_step(tmp_path / "global_step9", {"w": torch.randn(2, 2)})
    deepspeed_step(tmp_path / "global_step10", state := {"w": torch.randn(2, 2)})
    assert_same(fx.read_state_dict(tmp_path), state)
    assert_same(fx.read_state_dict(tmp_path / "global_step10"), state)
    for tag, message in (("global_step11\n", "global_step11, which is missing"), ("../other", "outside its folder")):
        (tmp_path / "latest").write_text(tag)
        with pytest.raises(fx.CheckpointError, match=message):
            fx.open_checkpoint(tmp_path)


def test_a_deepspeed_step_in_parts_is_never_read_as_whole(tmp_path):
    deepspeed_step(tmp_path / "a", {"w": torch.ones(2)}, [f"mp_rank_0{n}_model_states.pt" for n in range(2)])
    with pytest.raises(fx.CheckpointError, match="parts="):
        fx.open_checkpoint(tmp_path)
    names = [f"zero_pp_rank_{n}_mp_rank_00_model_states.pt" for n in range(2)]
    shapes = {"param_shapes": [{"w": torch.Size([2, 2])}], "frozen_param_shapes": {"f": torch.Size([3])}}
    deepspeed_step(tmp_path / "b", {"w": torch.ones(0), "f": torch.ones(0)}, names, **shapes)
    with fx.open_checkpoint(tmp_path) as checkpoint:
        assert ["zero_to_fp32" in tensor.problem for tensor in checkpoint.values()] == [True, True]


def test_the_usual_names_count_in_the_order_of_the_manual(tmp_path):
    order = [f"{stem}model.safetensors" for stem in ("", "diffusion_pytorch_", "pytorch_")]
    order += ["pytorch_model.bin", "diffusion_pytorch_model.bin", "other.safetensors", "other.pt", "other.nemo"]
    for name in order:
        torch.save({name: torch.ones(1)}, tmp_path / name)
    for name in order:
        assert list(fx.read_state_dict(tmp_path)) == [name]
        (tmp_path / name).unlink()


@pytest.mark.parametrize("other", ["model.pt", "model.ckpt", "model-00001-of-00001.safetensors", "pytorch_model.bin"])
def test_another_save_beside_the_usual_file_must_agree_with_it(tmp_path, other):
    save = safetensors.torch.save_file if other.endswith(".safetensors") else torch.save
    state = {"fc.weight": torch.randn(2, 3)}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    save(state, tmp_path / other)
    assert_same(fx.read_state_dict(tmp_path), state)
    save({"fc.weight": state["fc.weight"] + 1}, tmp_path / other)
    with pytest.raises(fx.CheckpointError, match="two models"):
        fx.read_state_dict(tmp_path)


def test_two_usual_files_with_no_name_in_common_are_two_models(tmp_path):
    safetensors.torch.save_file({"fc.weight": torch.randn(2, 3)}, tmp_path / "model.safetensors")
    torch.save({"bert.fc.weight": torch.randn(2, 3)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(fx.CheckpointError, match=r"two models.*all their names"):
        fx.read_state_dict(tmp_path)
