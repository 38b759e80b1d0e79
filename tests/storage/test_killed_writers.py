"""Wherever a write into a folder is killed or fails, the folder holds the old model or the new one."""

import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

import fluximport as fx
from tests.storage.contents import contents_of

ONE_FILE = 99
SHARD_BYTES = [(16, 16), (8, 16), (16, ONE_FILE), (ONE_FILE, 16), (ONE_FILE, ONE_FILE)]


def weights(value):
    return {name: np.full(2, value, np.float32) for name in "abc"}


def export(folder, value, shard_bytes):
    options = {"template": weights(value), "max_shard_bytes": shard_bytes, "config": {"value": value}}
    fx.export_torch_ckpt(weights(value), folder, [fx.param("*")], **options)


def value_of(arrays):
    assert sorted(arrays) == ["a", "b", "c"]
    (value,) = {float(array[0]) for array in arrays.values()}
    return value


def read_as_transformers_does(folder):
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        files = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    return {name: array for file in files for name, array in safetensors.numpy.load_file(folder / file).items()}


def before_each_change(patch, hook):
    """Call `hook` before each call that changes a name in the file system."""

    def hooked(function):
        def call(*arguments, **options):
            hook()
            return function(*arguments, **options)

        return call

    for name in ("rename", "replace", "link", "unlink"):
        patch.setattr(os, name, hooked(getattr(os, name)))


def states_after_a_kill(folder, write):
    """A copy of the folder as each possible kill would leave it. No cleanup runs after a kill, so a copy is exact."""
    copies, seen = [], []

    def copy():
        if (contents := contents_of(folder)) not in seen:
            seen.append(contents)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed {len(copies)}"), symlinks=True))

    with pytest.MonkeyPatch.context() as patch:
        before_each_change(patch, copy)
        write()
    return copies


@pytest.fixture(params=["links", "no links"])
def has_links(request, monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no links":
        monkeypatch.setattr(os, "link", unsupported)
    return request.param == "links"


@pytest.mark.parametrize(("old_bytes", "new_bytes"), SHARD_BYTES)
def test_an_export_is_old_or_new_after_any_kill(tmp_path, has_links, old_bytes, new_bytes):
    export(folder := tmp_path / "model", 1, old_bytes)
    export(fresh := tmp_path / "fresh", 3, new_bytes)
    values = []
    for killed in states_after_a_kill(folder, lambda: export(folder, 2, new_bytes)):
        values.append(value_of(fx.read_state_dict(killed)))
        assert value_of(read_as_transformers_does(killed)) == values[-1]
        if has_links or (killed / "config.json").exists():
            assert json.loads((killed / "config.json").read_text()) == {"value": values[-1]}
        export(killed, 3, new_bytes)
        assert value_of(fx.read_state_dict(killed)) == 3
        if has_links:
            left = {name: data for name, data in contents_of(killed).items() if ".partial" not in name}
            assert left == contents_of(fresh)
    assert values == sorted(values)
    assert values[0] == 1
    assert value_of(fx.read_state_dict(folder)) == 2


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")], ids=repr)
@pytest.mark.parametrize(("old_bytes", "new_bytes"), [(ONE_FILE, 16)])
def test_a_failure_at_any_step_brings_the_old_files_back(tmp_path, fault, old_bytes, new_bytes):
    def fail_once():
        if next(steps) == failing:
            raise fault

    def visible(folder):
        return {name: data for name, data in contents_of(folder).items() if not name.startswith(".")}

    export(old := tmp_path / "old", 1, old_bytes)
    export(new := tmp_path / "new", 2, new_bytes)
    for failing in itertools.count():
        folder, steps = shutil.copytree(old, tmp_path / str(failing)), itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            before_each_change(patch, fail_once)
            try:
                export(folder, 2, new_bytes)
                allowed = [new]
            except fx.CheckpointError:
                allowed = [old]
            except KeyboardInterrupt:
                # It may come while the hidden files are being deleted, when the work is done.
                allowed = [old, new]
        assert visible(folder) in map(visible, allowed)
        if next(steps) <= failing:
            break
    assert failing > 10


@pytest.mark.slow
def test_an_orbax_folder_is_old_or_new_after_any_kill(tmp_path, monkeypatch):
    from fluximport.storage.output import local

    def observed(*arguments):
        killed.extend(states_after_a_kill(folder, lambda: switch(*arguments)))
        return True

    killed, switch = [], local.switch_by_links
    fx.save_params(weights(1), folder := tmp_path / "run")
    monkeypatch.setattr(local, "switch_by_links", observed)
    fx.save_params(weights(2), folder)
    monkeypatch.undo()
    assert {value_of(fx.load_params(state)) for state in killed} == {1, 2}
    fx.save_params(weights(3), halfway := killed[len(killed) // 2])
    assert value_of(fx.load_params(halfway)) == 3
    assert not any(path.is_symlink() for path in halfway.rglob("*"))


@pytest.mark.slow
def test_transformers_loads_the_old_model_or_the_new_after_any_kill(tmp_path):
    from tests.exporting.tiny_models import llama, load

    def write(shard_bytes, scale):
        params = fx.import_torch_ckpt(tmp_path / "base", [fx.param("**", [fx.scale(scale)])])
        options = {"template": tmp_path / "base", "max_shard_bytes": shard_bytes, "config": {"scale": scale}}
        fx.export_torch_ckpt(params, tmp_path / "out", [fx.param("**")], **options)

    (model := llama()).save_pretrained(tmp_path / "base")
    write(10**6, 1)
    scales = set()
    for killed in states_after_a_kill(tmp_path / "out", lambda: write(9000, 2)):
        loaded = load(killed)
        scales.add(loaded.config.scale)
        for name, tensor in loaded.state_dict().items():
            np.testing.assert_array_equal(tensor, loaded.config.scale * model.state_dict()[name])
    assert scales == {1, 2}
