"""NeMo's tar and Stable-Baselines3's zip. Stable-Baselines3 2.9.2 wrote the sample, after 16 steps of PPO."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

import fluximport as fx
from tests.formats.builders import assert_same, saved, tarred, zipped

PPO = Path(__file__).with_name("stable_baselines3_ppo.zip")


def ppo_members():
    with zipfile.ZipFile(PPO) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def state():
    return {"encoder.weight": torch.randn(4, 4), "encoder.bias": torch.randn(4)}


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_nemo_archive_of_a_folder(tmp_path, state, format):
    (content := tmp_path / "content").mkdir()
    torch.save(state, content / "model_weights.ckpt")
    for name in ("model_config.yaml", *(f"{n}{'0' * 110}_tokenizer.model" for n in range(40))):
        (content / name).write_text("text")
    with tarfile.open(tmp_path / "asr.nemo", "w:", format=format) as archive:
        archive.add(content, arcname=".")
    assert_same(fx.read_state_dict(tmp_path / "asr.nemo", verify=True), state)
    assert_same(fx.read_state_dict(tmp_path), state)


def test_a_size_too_large_for_a_tar_header(write, state):
    """From 8 GiB on, the header says 0 and an extension has the size."""
    header = tarfile.TarInfo("model_weights.ckpt")
    header.pax_headers = {"size": str(len(data := saved(state)))}
    path = write(header.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512 + 1024))
    with tarfile.open(path) as archive:
        assert archive.extractfile("model_weights.ckpt").read() == data
    assert_same(fx.read_state_dict(path), state)


def test_nemo_archives_that_cannot_be_read(write, state):
    whole = tarred({"model_weights.ckpt": saved(state)})
    for data, message in [
        (tarred({f"mp_rank_0{n}/model_weights.ckpt": saved(state) for n in range(2)}), "several parts"),
        (tarred({"model_weights.ckpt": saved(state)[:-30]}), "model_weights.ckpt: the file is cut short"),
        (whole[:1000], "cut short"),
        (tarred({"model_weights.ckpt": whole}), "Extract it first"),
        (tarred({"notes.txt": b""}), "tar archive of notes.txt"),
    ]:
        with pytest.raises(fx.CheckpointError, match=message):
            fx.open_checkpoint(write(data))


@pytest.mark.parametrize("is_deflated", [False, True])
def test_a_stable_baselines_policy(write, is_deflated):
    path = write(zipped(ppo_members(), root="", compression=zipfile.ZIP_DEFLATED)) if is_deflated else PPO
    with fx.open_checkpoint(path, verify=True) as checkpoint:
        assert_same(checkpoint, torch.load(io.BytesIO(ppo_members()["policy.pth"])))
        assert checkpoint.extras["policy.optimizer"]["param_groups"][0]["lr"] == 3e-4


def test_a_bundle_in_a_bundle_is_refused(write):
    with pytest.raises(fx.CheckpointError, match=r"policy\.pth: it is a zip archive with no data\.pkl"):
        fx.open_checkpoint(write(zipped({"policy.pth": PPO.read_bytes()}, root="")))


def test_a_bundle_may_hold_only_so_many_files(write, state):
    files = {"policy.pth": saved(state)} | {f"{n}.pth": saved({}) for n in range(63)}
    assert_same(fx.read_state_dict(write(zipped(files, root=""))), state)
    with pytest.raises(fx.CheckpointError, match="64"):
        fx.open_checkpoint(write(zipped(files | {"last.pth": saved({})}, root="")))
    members = dict.fromkeys(map(str, range(4096)), b"") | {"model_weights.ckpt": saved(state)}
    with pytest.raises(fx.CheckpointError, match=r"4,?096"):
        fx.open_checkpoint(write(tarred(members, tarfile.GNU_FORMAT)))
