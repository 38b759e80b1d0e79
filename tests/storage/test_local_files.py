import gc
import os
import shutil
import time

import numpy as np
import pytest
import safetensors.torch
import torch

import fluximport as fx
from fluximport.storage.local import LocalFile
from tests.formats.builders import assert_same, saved


@pytest.mark.parametrize("system", ["preadv", "short preadv", "no preadv"])
def test_buffers_are_filled_in_turn(write, monkeypatch, system):
    if system == "no preadv":
        monkeypatch.delattr(os, "preadv")
    elif system == "short preadv":
        preadv = os.preadv
        monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:3]], at))
    buffers = [bytearray(size) for size in (4, 0, 1, 7)]
    LocalFile(write(bytes(range(20)))).read_into(5, [memoryview(buffer) for buffer in buffers])
    assert b"".join(buffers) == bytes(range(5, 17))
    state = {"w": torch.randn(30, 20).T}
    assert_same(fx.read_state_dict(write(saved(state))), state)


def test_a_file_cut_short_while_open_is_an_error(write):
    path = write(saved({"w": torch.ones(100_000)}))
    with fx.open_checkpoint(path) as checkpoint:
        size = path.stat().st_size
        os.truncate(path, 1000)
        with pytest.raises(fx.CheckpointError, match=f"{size}"):
            np.asarray(checkpoint["w"])


def test_a_file_rewritten_while_open_is_an_error(write):
    path = write(saved({"w": torch.ones(2)}))
    os.utime(path, (0, 0))
    with fx.open_checkpoint(path) as checkpoint:
        path.write_bytes(saved({"w": torch.zeros(2)}))
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["w"])


@pytest.mark.parametrize("is_linked_first", [False, True])
def test_a_rewrite_that_keeps_the_size_and_the_date_is_an_error(write, is_linked_first):
    old, new = (write(safetensors.torch.save({"w": torch.full((9,), value)})) for value in (1.0, 2.0))
    for path in (old, new):
        os.utime(path, (1e9, 1e9))
    with fx.open_checkpoint(old) as checkpoint:
        if is_linked_first:
            os.link(old, f"{old}.backup")
        assert checkpoint["w"][0] == 1
        time.sleep(0.02 * is_linked_first)
        shutil.copy2(new, old)
        with pytest.raises(fx.CheckpointError, match="changed after it was opened"):
            np.asarray(checkpoint["w"])


def test_a_file_stays_readable_while_its_names_change(write):
    path, other = write(saved({"w": torch.ones(2)})), write(saved({"w": torch.zeros(2)}))
    os.utime(path, (0, 0))
    steps = [(os.link, path, f"{path}.a"), (os.replace, other, path), (os.unlink, f"{path}.a")]
    with fx.open_checkpoint(path) as checkpoint:
        for function, *arguments in steps:
            function(*arguments)
            assert np.asarray(checkpoint["w"]).tolist() == [1, 1]


def test_a_tensor_outlives_its_checkpoint_and_its_file(write):
    path = write(saved({"w": torch.ones(2)}))
    tensor = fx.open_checkpoint(path)["w"]
    path.unlink()
    gc.collect()
    assert np.asarray(tensor).tolist() == [1, 1]


def test_paths_that_are_no_file(tmp_path, write):
    for missing in (tmp_path / "absent.pt", write(b"") / "below", ""):
        with pytest.raises(FileNotFoundError):
            fx.open_checkpoint(missing)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fx.CheckpointError, match="not a regular file"):
        fx.open_checkpoint(tmp_path / "pipe")
