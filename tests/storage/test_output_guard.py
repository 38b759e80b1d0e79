"""No writer lets a part of a model replace the whole, and each judges its place again at the last moment."""

import errno
import os
import shutil
import uuid

import numpy as np
import pytest
import torch

import fluximport as fx
from fluximport.cli.main import main
from fluximport.formats.safetensors_writer import write_safetensors, write_safetensors_shards
from fluximport.storage.output import OutputKind, resolve_output
from fluximport.tensors import duplicates
from tests.storage.contents import contents_of
from tests.support import assert_same_trees, normal

BODY, HEAD = {f"w{n}": normal(4, 4, seed=n) for n in range(6)}, {"head": normal(2, 4)}
WHOLE = BODY | HEAD


def export(tree, path, **options):
    fx.export_torch_ckpt(tree, path, [fx.param("*")], template=tree, **options)


WRITERS = {
    "m.pt": export,
    "m.safetensors": export,
    "folder": export,
    "shards": lambda tree, path: export(tree, path, max_shard_bytes=64),
    "p.safetensors": fx.save_params,
    "orbax": fx.save_params,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_part_or_a_much_smaller_model_is_refused_even_by_force(tmp_path, name):
    WRITERS[name](WHOLE, path := tmp_path / name)
    before = contents_of(tmp_path)
    for tree, place in ((HEAD, path), (BODY, path), ({"other": normal(2)}, resolve_output(path).forced())):
        with pytest.raises(fx.CheckpointError, match="it holds a larger model"):
            WRITERS[name](tree, place)
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("name", WRITERS)
def test_a_part_is_refused_also_without_its_prefix(tmp_path, name):
    if WRITERS[name] is fx.save_params:
        fx.save_params({"body": BODY} | HEAD, tmp_path / name)
    else:
        whole = {f"body.{key}": value for key, value in BODY.items()} | HEAD
        params = fx.import_torch_ckpt(whole, rules := [fx.param("**")])
        fx.export_torch_ckpt(params, tmp_path / name, rules, template=whole)
    before = contents_of(tmp_path)
    with pytest.raises(fx.CheckpointError, match="larger model, whose tensors head this"):
        WRITERS[name](BODY, tmp_path / name)
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize("name", ["m.pt", "folder", "p.safetensors", "orbax"])
def test_a_toy_model_with_the_same_names_is_refused(tmp_path, name):
    WRITERS[name]({"w": normal(1000, 1000)}, tmp_path / name)
    before = contents_of(tmp_path)
    with pytest.raises(fx.CheckpointError, match="larger model, of 1,000,000 values"):
        WRITERS[name]({"w": normal(8, 8)}, tmp_path / name)
    assert contents_of(tmp_path) == before
    WRITERS[name]({"w": normal(100, 1000)}, tmp_path / name)
    assert contents_of(tmp_path) != before


@pytest.mark.parametrize("name", WRITERS)
def test_tied_copies_and_buffers_are_no_loss(tmp_path, name):
    table = {"table": normal(8, 4)}
    buffers = {"inv_freq": normal(2), "position_ids": np.int32([[0, 1]]), "mask": np.ones((1, 1, 2, 2), np.float32)}
    WRITERS[name](table | {"tied": normal(8, 4)} | buffers, tmp_path / name)
    WRITERS[name](table, tmp_path / name)
    read = fx.load_params if WRITERS[name] is fx.save_params else fx.read_state_dict
    assert_same_trees(read(tmp_path / name), table)


@pytest.mark.parametrize("name", ["m.pt", "shards", "orbax"])
def test_the_guard_holds_in_a_bucket(name):
    WRITERS[name](WHOLE, url := f"memory://{uuid.uuid4().hex}/{name}")
    with pytest.raises(fx.CheckpointError, match="it holds a larger model"):
        WRITERS[name](HEAD, url)


def test_convert_does_not_replace_a_larger_model_by_force(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    export(HEAD, "head.pt")
    fx.save_params(WHOLE, "p.safetensors")
    (tmp_path / "r.py").write_text("import fluximport as fx\nRULES = [fx.param('*')]")
    assert main(["convert", "head.pt", "p.safetensors", "--rules", "r.py", "--force"]) == 1
    assert "larger model" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["missing shard", "only one shard left", "missing index", "damaged index"])
def test_a_damaged_folder_is_replaced_only_by_the_whole_model(tmp_path, damage):
    export(WHOLE, tmp_path, max_shard_bytes=64)
    shards, index = sorted(tmp_path.glob("*.safetensors")), tmp_path / "model.safetensors.index.json"
    for path in {"missing shard": shards[:1], "only one shard left": shards[:-1]}.get(damage, [index]):
        path.unlink()
    if damage == "damaged index":
        index.write_text("{")
    before = contents_of(tmp_path)
    with pytest.raises(fx.CheckpointError, match="this write lacks"):
        export(HEAD, tmp_path)
    assert contents_of(tmp_path) == before
    export(WHOLE, tmp_path)
    assert list(contents_of(tmp_path)) == ["model.safetensors"]


@pytest.mark.parametrize("name", ["m.pt", "shards", "p.safetensors"])
def test_no_failure_to_open_a_file_turns_the_guard_off(tmp_path, monkeypatch, name):
    def failing_once(*arguments, **options):
        calls.append(arguments)
        if len(calls) == failing:
            raise OSError(errno.EMFILE, "Too many open files")
        return plain_open(*arguments, **options)

    WRITERS[name](WHOLE, tmp_path / name)
    before, plain_open, calls, failing = contents_of(tmp_path), os.open, [], 0
    monkeypatch.setattr(os, "open", failing_once)
    while len(calls) >= failing:
        calls, failing = [], failing + 1
        with pytest.raises(fx.CheckpointError):
            WRITERS[name](HEAD, resolve_output(tmp_path / name).forced())
    assert failing > 3
    assert contents_of(tmp_path) == before


def test_the_search_for_tied_copies_reads_each_tensor_at_most_twice(tmp_path, monkeypatch):
    reads, digest = [], duplicates._digest
    monkeypatch.setattr(duplicates, "_digest", lambda tensor: reads.append(tensor) or digest(tensor))
    monkeypatch.setattr(duplicates, "_SAMPLE_ELEMENTS", 1)
    whole = {f"w{n}": np.float32([0, n]) for n in range(40)}
    export(whole, tmp_path)
    with pytest.raises(fx.CheckpointError, match="larger model"):
        export(dict(list(whole.items())[:20]), tmp_path)
    assert len(reads) == 80


@pytest.mark.parametrize("was_there", [False, True])
def test_a_file_that_appears_during_a_write_is_judged_too(tmp_path, was_there):
    path = tmp_path / "m.pt"
    if was_there:
        export(HEAD, path)
    with pytest.raises(fx.CheckpointError, match="nothing else in it"):
        write_safetensors(path, fx.open_checkpoint(HEAD), advance=lambda _: torch.save({"epoch": 7}, path))
    assert torch.load(path) == {"epoch": 7}
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_that_changes_while_it_is_judged_is_kept(tmp_path):
    def grows(old):
        path.write_bytes(old.read_bytes() + b"more")
        return True

    (path := tmp_path / "log").write_bytes(b"old")
    with (
        pytest.raises(fx.CheckpointError, match="another program"),
        resolve_output(path).write(OutputKind("log", grows)),
    ):
        pass
    assert path.read_bytes().startswith(b"old")


def test_a_command_without_force_replaces_nothing_that_appears_meanwhile(tmp_path):
    output = resolve_output(path := tmp_path / "m.safetensors").only_if_free("it is taken")
    with pytest.raises(fx.CheckpointError, match="it is taken"):
        write_safetensors(output, fx.open_checkpoint(HEAD), advance=lambda _: export(HEAD, path))


@pytest.mark.parametrize(("first_bytes", "last_bytes"), [(999, 64), (64, 999), (64, 128)])
def test_of_two_exports_at_once_the_last_to_end_stays_alone(tmp_path, first_bytes, last_bytes):
    def other_export(_):
        export({name: -array for name, array in WHOLE.items()}, tmp_path / "out", max_shard_bytes=first_bytes)

    tensors = fx.open_checkpoint(WHOLE)
    write_safetensors_shards(tmp_path / "out", tensors, max_shard_bytes=last_bytes, advance=other_export)
    write_safetensors_shards(tmp_path / "alone", tensors, max_shard_bytes=last_bytes)
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "alone")


def test_a_larger_model_that_appears_during_an_export_is_kept(tmp_path):
    def arrive(_):
        shutil.copytree(tmp_path / "whole", tmp_path / "out", dirs_exist_ok=True)

    export(WHOLE, tmp_path / "whole", max_shard_bytes=64)
    with pytest.raises(fx.CheckpointError, match="larger model"):
        write_safetensors_shards(tmp_path / "out", fx.open_checkpoint(HEAD), max_shard_bytes=99, advance=arrive)
    assert contents_of(tmp_path / "out") == contents_of(tmp_path / "whole")
