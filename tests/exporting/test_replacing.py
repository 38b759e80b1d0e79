"""An export never destroys weights that it does not write back."""

import os
import zipfile
from contextlib import ExitStack

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch

import fluximport as fx
from fluximport.cli.main import main
from tests.exporting.tiny_models import contents
from tests.formats.builders import quietly, saved, tarred
from tests.support import normal

RULES = [fx.param("**")]
PARAMS = {"w": normal(2)}
SPELLINGS = {
    "path": lambda path, stack: path,
    "home": lambda path, stack: f"~/{path.name}",
    "detour": lambda path, stack: path.parent / ".." / path.parent.name / path.name,
    "url": lambda path, stack: path.as_uri(),
    "folder": lambda path, stack: path.parent,
    "symbolic link": lambda path, stack: linked(os.symlink, path),
    "open checkpoint": lambda path, stack: stack.enter_context(fx.open_checkpoint(path)),
    "its tensors": lambda path, stack: dict(stack.enter_context(fx.open_checkpoint(path))),
}


def linked(link, path):
    link(path, other := path.parent.parent / "link")
    return other


@pytest.fixture(params=SPELLINGS)
def export_in_place(request, tmp_path, monkeypatch):
    """Saves a checkpoint, and gives its path and a function that exports onto it with itself as the template."""
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))

    def prepare(checkpoint):
        torch.save(checkpoint, path := folder / "run.pt")
        template = SPELLINGS[request.param](path, stack)
        return path, lambda **options: fx.export_torch_ckpt(PARAMS, path, RULES, template=template, **options)

    with ExitStack() as stack:
        yield prepare


@pytest.mark.parametrize(
    ("checkpoint", "options"),
    [
        ({"model": {"w": torch.zeros(2)}, "epoch": 3}, {}),
        ({"model": {"w": torch.zeros(2)}, "ema": {"w": torch.ones(2)}}, {}),
        ({"body.w": torch.zeros(2), "head.w": torch.ones(2)}, {"select": "body"}),
    ],
)
def test_a_template_that_holds_more_is_never_replaced(export_in_place, checkpoint, options):
    path, export = export_in_place(checkpoint)
    before = path.read_bytes()
    with pytest.raises(fx.CheckpointError, match="it is the template, and holds more"):
        export(**options)
    assert path.read_bytes() == before


@pytest.mark.parametrize("checkpoint", [{"w": torch.zeros(2)}, {"state_dict": {"module.w": torch.zeros(2)}}])
def test_a_template_that_is_written_back_whole_is_replaced(export_in_place, checkpoint):
    path, export = export_in_place(checkpoint)
    export()
    np.testing.assert_array_equal(torch.load(path)["w"], PARAMS["w"])


def test_an_open_checkpoint_that_selects_is_not_the_whole_file(tmp_path):
    safetensors.numpy.save_file({"a.w": normal(2), "b": normal(1)}, path := tmp_path / "model.safetensors")
    before = contents(tmp_path)
    with fx.open_checkpoint(path, select="a") as template:
        with pytest.raises(fx.CheckpointError, match="it is the template"):
            fx.export_torch_ckpt(PARAMS, path, RULES, template=template)
        with pytest.raises(fx.CheckpointError, match="it is the template"), pytest.warns(match="only the selected"):
            fx.export_torch_ckpt(PARAMS, tmp_path, RULES, template=template)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("out", ["", "model.safetensors"])
def test_a_template_that_is_replaced_keeps_its_metadata(tmp_path, out):
    safetensors.numpy.save_file({"w": np.zeros(2)}, path := tmp_path / "model.safetensors", {"author": "me"})
    fx.export_torch_ckpt(PARAMS, tmp_path / out, RULES, template=tmp_path, metadata={"step": "3"})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"author": "me", "step": "3", "format": "pt"}
        np.testing.assert_array_equal(file.get_tensor("w"), PARAMS["w"])


def test_one_shard_as_the_template_does_not_stand_for_its_folder(tmp_path):
    weights = {"w": normal(2), "v": normal(1)}
    fx.export_torch_ckpt(weights, tmp_path, RULES, template=weights, max_shard_bytes=8)
    before = contents(tmp_path)
    with pytest.raises(fx.CheckpointError, match=r"holds more than these weights \(v\)"):
        fx.export_torch_ckpt(PARAMS, tmp_path, RULES, template=tmp_path / "model-00001-of-00002.safetensors")
    assert contents(tmp_path) == before


def test_a_part_does_not_replace_the_whole_model(base):
    before = contents(base)
    with pytest.raises(fx.CheckpointError, match="it holds a larger model"):
        fx.export_torch_ckpt(PARAMS, base, RULES, template=PARAMS)
    assert contents(base) == before


@pytest.mark.parametrize(
    "old",
    [{"w": normal(9)}, {"w": normal(2), "tied": normal(2)}, {"prefix.w": normal(2)}],
    ids=["another size", "a tied copy", "other names"],
)
def test_an_earlier_export_of_the_model_is_replaced(tmp_path, old):
    safetensors.numpy.save_file(old, tmp_path / "model.safetensors")
    fx.export_torch_ckpt(PARAMS, tmp_path, RULES, template=PARAMS)
    assert list(fx.read_state_dict(tmp_path)) == ["w"]


@pytest.mark.parametrize("out", ["run.pt", "p.safetensors"])
def test_force_does_not_destroy_what_the_command_reads(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": {"w": torch.zeros(2)}, "epoch": 3}, "run.pt")
    fx.save_params(PARAMS, "p.safetensors")
    (tmp_path / "r.py").write_text("import fluximport as fx\nRULES = [fx.param('w')]")
    before = (tmp_path / out).read_bytes()
    assert main(f"export p.safetensors {out} --template run.pt --rules r.py --force".split()) == 1
    assert (tmp_path / out).read_bytes() == before


def test_one_shard_is_no_place_for_the_whole_template(tmp_path):
    params = {"a": normal(2), "b": normal(3)}
    fx.export_torch_ckpt(params, tmp_path, RULES, template=params, max_shard_bytes=1)
    before = contents(tmp_path)
    with pytest.raises(fx.CheckpointError, match="one of several files"):
        fx.export_torch_ckpt(params, tmp_path / "model-00001-of-00002.safetensors", RULES, template=tmp_path)
    assert contents(tmp_path) == before


def test_a_stray_shard_stays(tmp_path):
    safetensors.numpy.save_file({"other": normal(1)}, stray := tmp_path / "model-00001-of-00009.safetensors")
    fx.export_torch_ckpt(PARAMS, tmp_path, RULES, template=PARAMS)
    assert list(fx.read_state_dict(stray)) == ["other"]


@pytest.mark.parametrize("own", ['{"model_type": "x", "hidden_act": "relu"}', '{"lr": 0.1}'])
def test_a_config_in_the_output_that_computes_something_else_is_refused(own, tmp_path):
    fx.export_torch_ckpt(
        PARAMS, tmp_path / "t", RULES, template=PARAMS, config={"model_type": "x", "hidden_act": "gelu"}
    )
    (tmp_path / "config.json").write_text(own)
    with pytest.raises(fx.RuleError, match="may describe another model"):
        fx.export_torch_ckpt(PARAMS, tmp_path, RULES, template=tmp_path / "t")


@pytest.mark.parametrize("other", [{"epoch": 3}, {"ema": {"w": torch.ones(2)}}])
def test_a_training_checkpoint_that_is_not_the_template_is_not_replaced_either(tmp_path, other):
    torch.save({"model": {"w": torch.zeros(2)}} | other, tmp_path / "run.pt")
    before = contents(tmp_path)
    with pytest.raises(fx.CheckpointError, match="with nothing else in it"):
        fx.export_torch_ckpt(PARAMS, tmp_path / "run.pt", RULES, template=PARAMS)
    assert contents(tmp_path) == before


def _with_a_note(module, path):
    torch.save(module.state_dict(), path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("m/notes.txt", "trained on Tuesday")


HOLDING_MORE = {
    "module": torch.save,
    "legacy module": lambda module, path: torch.save(module, path, _use_new_zipfile_serialization=False),
    "script": quietly()(lambda module, path: torch.jit.script(module).save(path)),
    "nemo": lambda module, path: path.write_bytes(
        tarred({"model_config.yaml": b"a: 1", "model_weights.ckpt": saved(module.state_dict())})
    ),
    "zip with a note": _with_a_note,
}


@pytest.mark.parametrize("is_template", [False, True])
@pytest.mark.parametrize("write", HOLDING_MORE.values(), ids=HOLDING_MORE)
def test_a_file_that_reads_as_a_state_dict_and_holds_more_is_not_replaced(tmp_path, write, is_template):
    module, path, rules = torch.nn.Sequential(torch.nn.Linear(2, 2)), tmp_path / "m.pt", [fx.linear("0")]
    write(module, path)
    before, params = path.read_bytes(), fx.import_torch_ckpt(path, rules)
    with pytest.raises(fx.CheckpointError, match="holds more than" if is_template else "nothing else in it"):
        fx.export_torch_ckpt(params, path, rules, template=path if is_template else module.state_dict())
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("model-00001-of-00002.safetensors", "model-00001-of-00002.safetensors", "one shard of a model"),
        ("model.safetensors", "pytorch_model.bin", "would load in place of the new weights"),
    ],
)
def test_a_file_is_not_written_where_its_folder_would_load_old_weights(tmp_path, old, new, message):
    template = {"w": np.zeros(2, np.float32)}
    safetensors.numpy.save_file(template, tmp_path / old)
    before = contents(tmp_path)
    with pytest.raises(fx.CheckpointError, match=message):
        fx.export_torch_ckpt(PARAMS, tmp_path / new, RULES, template=template)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["saved.safetensors", "saved"])
def test_parameters_alone_do_not_replace_a_save_with_running_statistics(tmp_path, name):
    params = {"params": {"fc": {"kernel": normal(30, 8)}, "norm": {"scale": normal(8)}}}
    statistics = {"norm": {"mean": normal(8, seed=1)}}
    fx.save_params(params | {"batch_stats": statistics}, tmp_path / name)
    with pytest.raises(fx.CheckpointError, match="batch_stats/norm/mean"):
        fx.save_params(params, tmp_path / name)
    np.testing.assert_array_equal(fx.load_params(tmp_path / name)["batch_stats"]["norm"]["mean"], normal(8, seed=1))
