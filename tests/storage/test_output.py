"""The gate on a local disk: what a write may replace, and where it lands."""

import os
import shutil
import stat
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
import torch

import fluximport as fx
from fluximport.cli.main import main
from fluximport.formats.safetensors_writer import write_safetensors_shards
from fluximport.storage.output import FolderChange, resolve_output
from tests.storage.contents import contents_of
from tests.support import assert_same_trees, normal

OLD, NEW = {"fc": {"kernel": normal(2, 3)}}, {"head": {"kernel": normal(3, 2)}}


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def shards(folder, value=0, size=8):
    write_safetensors_shards(
        folder, fx.open_checkpoint({name: np.full(2, value, np.float32) for name in "abc"}), max_shard_bytes=size
    )


@pytest.mark.parametrize("spelling", ["~/project", "new/../project", "project/", "file://{}/project", "link"])
def test_a_folder_of_other_files_is_refused_under_any_spelling(tmp_path, spelling):
    put("project/notes.txt")
    Path("link").symlink_to("project")
    before = contents_of(tmp_path)
    with pytest.raises(fx.CheckpointError, match="other files"):
        fx.save_params(NEW, spelling.format(tmp_path))
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("name", ["p", "p.safetensors"])
def test_what_is_saved_under_a_spelling_is_read_under_it(tmp_path, name):
    fx.save_params(OLD, f"~/{name}")
    for spelling in (f"~/{name}", f"file://{tmp_path}/{name}"):
        assert_same_trees(fx.load_params(spelling), OLD)
        assert main(["diff", spelling, name]) == 0


@pytest.mark.parametrize("writer", ["ours", "orbax", "zarr"])
def test_saving_again_keeps_what_was_added_and_nothing_stale(tmp_path, writer):
    if writer == "ours":
        fx.save_params(OLD, "run")
    else:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=writer == "orbax")) as checkpointer:
            checkpointer.save(tmp_path / "run", jax.device_put(OLD))
    stale = contents_of(Path("run"))
    put("run/config.json")
    put("run/d/notes.txt")
    fx.save_params(OLD, "run/best")
    added = {name: data for name, data in contents_of(Path("run")).items() if name not in stale}
    fx.save_params(NEW, "run")
    fx.save_params(NEW, "fresh")
    after = contents_of(Path("run"))
    assert added.items() <= after.items()
    assert after.keys() & stale.keys() <= contents_of(Path("fresh")).keys()
    assert_same_trees(fx.load_params("run"), NEW)
    assert_same_trees(fx.load_params("run/best"), OLD)


def test_only_an_output_of_the_same_kind_is_replaced(tmp_path):
    torch.save({"w": torch.ones(2)}, "m.ckpt")
    safetensors.numpy.save_file({"fc.weight": normal(2)}, "torch.safetensors")
    fx.Trace({"fc/out": normal(2)}).save("trace.safetensors")
    fx.save_params(OLD, "params.safetensors")
    os.mkfifo("pipe")
    before = contents_of(tmp_path)
    for write in (
        lambda: fx.save_params(NEW, "m.ckpt"),
        lambda: fx.save_params(NEW, resolve_output("m.ckpt").forced()),
        lambda: fx.save_params(NEW, "torch.safetensors"),
        lambda: fx.save_params(NEW, "trace.safetensors"),
        lambda: fx.Trace({"a": normal(2)}).save("params.safetensors"),
        lambda: fx.write_latent("m.ckpt", normal(2)),
        lambda: fx.write_latent("pipe", normal(2)),
    ):
        with pytest.raises(fx.CheckpointError, match="another path"):
            write()
    assert contents_of(tmp_path) == before


def test_writes_that_lose_nothing_go_through():
    for name in ("empty.safetensors", "empty"):
        Path(name).touch()
    Path("made").mkdir()
    put("killed/.killed.0123456789ab.partial/data")
    safetensors.numpy.save_file({"fc/kernel": normal(2)}, "theirs.safetensors")
    for name in ("empty.safetensors", "empty", "made", "killed", "theirs.safetensors"):
        fx.save_params(NEW, name)
        assert_same_trees(fx.load_params(name), NEW)


def test_a_link_is_written_through():
    fx.save_params(OLD, "run/p.safetensors")
    Path("latest.safetensors").symlink_to("run/p.safetensors")
    fx.save_params(NEW, "latest.safetensors")
    assert Path("latest.safetensors").is_symlink()
    assert_same_trees(fx.load_params("run/p.safetensors"), NEW)
    Path("loop").symlink_to("loop")
    with pytest.raises(fx.CheckpointError, match="loop"):
        fx.save_params(NEW, "loop")


def test_the_hub_cache_is_never_rewritten(tmp_path):
    repository = tmp_path / "hub/models--org--name"
    (snapshot := repository / "snapshots/abc").mkdir(parents=True)
    (repository / "blobs").mkdir()
    safetensors.numpy.save_file({"a": normal(2)}, repository / "blobs/0f", {"format": "pt"})
    (snapshot / "model.safetensors").symlink_to("../../blobs/0f")
    before = contents_of(repository)
    Path("mine.safetensors").symlink_to(snapshot / "model.safetensors")
    shutil.copytree(snapshot, "links", copy_function=os.symlink)
    Path("linked").symlink_to(snapshot)

    fx.save_params(NEW, "mine.safetensors")
    assert_same_trees(fx.load_params("mine.safetensors"), NEW)
    shards("links", 5, size=99)
    assert fx.read_state_dict("links")["a"].tolist() == [5, 5]
    for write in (lambda: shards("linked"), lambda: fx.save_params(NEW, snapshot / "model.safetensors")):
        with pytest.raises(fx.CheckpointError, match="Hugging Face cache"):
            write()
    assert contents_of(repository) == before


def test_private_files_stay_private():
    def mode(path):
        return stat.S_IMODE(Path(path).stat().st_mode)

    Path("plain").touch()
    fx.save_params(OLD, "p.safetensors")
    assert mode("p.safetensors") == mode("plain")
    fx.save_params(OLD, "orbax")
    shards("model", size=99)
    for path, bits in (("p.safetensors", 0o600), ("model/model.safetensors", 0o600), ("orbax", 0o700)):
        Path(path).chmod(bits)
    fx.save_params(NEW, "p.safetensors")
    fx.save_params(NEW, "orbax")
    shards("model")
    assert {mode(path) for path in ("p.safetensors", *Path("model").iterdir())} == {0o600}
    assert mode("orbax") == 0o700


@pytest.mark.parametrize("out", ["m.ckpt/", "~/m.ckpt", "new/../m.ckpt", "soft.safetensors", "hard.safetensors"])
@pytest.mark.parametrize("force", [[], ["--force"]])
def test_convert_never_replaces_its_source(tmp_path, capsys, out, force):
    torch.save({"fc.weight": torch.ones(2, 2)}, "m.ckpt")
    Path("soft.safetensors").symlink_to("m.ckpt")
    Path("hard.safetensors").hardlink_to("m.ckpt")
    put("r.py", "import fluximport as fx\nRULES = [fx.linear('fc')]")
    before = contents_of(tmp_path)
    assert main(["convert", "m.ckpt", out, "--rules", "r.py", *force]) == 1
    assert ("being read" if force else "exists already") in capsys.readouterr().err
    assert before.items() <= contents_of(tmp_path).items()


def test_a_folder_that_appears_during_a_write_is_kept():
    with resolve_output("out").write_files(FolderChange) as staging, staging.write("a/b") as file:
        file.write(b"new")
        put("out/config.json")
    assert contents_of(Path("out")) == {"a/b": b"new", "config.json": b"mine"}


@pytest.mark.parametrize("name", ["config.json", "../outside"])
def test_a_folder_write_touches_only_what_it_replaces(tmp_path, name):
    put("out/config.json")
    with pytest.raises(fx.CheckpointError), resolve_output("out").write_files(FolderChange) as s, s.write(name) as file:
        file.write(b"new")
    assert contents_of(tmp_path) == {"out/config.json": b"mine"}


def test_a_run_refuses_numbered_folders_that_it_would_delete(tmp_path):
    assert resolve_output("~/run/").run_folder() == str(tmp_path / "run")
    put("run/2024/scan.csv")
    with pytest.raises(fx.CheckpointError, match="2024"):
        resolve_output("run").run_folder()


@pytest.mark.parametrize("path", ["", "hf://org/repo/p.safetensors", "http://127.0.0.1/p.safetensors", "nothing://p"])
def test_a_place_that_cannot_be_written_makes_no_local_folder(tmp_path, path):
    with pytest.raises(fx.CheckpointError):
        fx.save_params(NEW, path)
    assert not list(tmp_path.iterdir())


def test_a_link_to_a_file_of_another_suffix_is_replaced_and_its_target_stays():
    fx.save_params(OLD, "p.safetensors")
    Path("p.safetensors").rename("blob")
    Path("p.safetensors").symlink_to("blob")
    fx.save_params(NEW, "p.safetensors")
    assert not Path("p.safetensors").is_symlink()
    assert_same_trees([fx.load_params("blob"), fx.load_params("p.safetensors")], [OLD, NEW])


def test_a_folder_is_refused_where_the_output_is_one_file():
    Path("p.safetensors").mkdir()
    with pytest.raises(fx.CheckpointError, match="folder"):
        fx.save_params(NEW, "p.safetensors")
    assert Path("p.safetensors").is_dir()
