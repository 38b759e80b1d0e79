import argparse

import jax
import numpy as np
import pytest
import torch

import fluximport as fx
from fluximport.cli.main import main
from tests.formats.builders import assert_same, saved

AXES = {"**.wq.weight": 0, "**.wo.weight": -1, "embed.weight": 0, "head.weight": 0}
CUTS = {"layers.0.wq.weight": 0, "layers.0.wo.weight": 1, "embed.weight": 0, "head.weight": 0}


@pytest.fixture
def state():
    embed = torch.randn(10, 8)
    weights = {"layers.0.wq.weight": torch.randn(8, 8), "layers.0.wo.weight": torch.randn(8, 8).bfloat16()}
    return weights | {
        "embed.weight": embed,
        "head.weight": embed,
        "norm.weight": torch.randn(8),
        "step": torch.tensor(3),
    }


def cut(state, count=3):
    parts = []
    for rank in range(count):
        part = {n: t.tensor_split(count, CUTS[n])[rank].clone() if n in CUTS else t.clone() for n, t in state.items()}
        parts.append(part | {"head.weight": part["embed.weight"]})
    return parts


def write(folder, parts, template="consolidated.{:02}.pth"):
    for rank, part in enumerate(parts):
        path = folder / template.format(rank)
        path.parent.mkdir(exist_ok=True)
        torch.save(part, path)
    return folder


@pytest.mark.parametrize(
    "template",
    ["consolidated.{:02}.pth", "mp_rank_{:02}_model_states.pt", "mp_rank_{:02}/model_optim_rng.pt", "mp_rank_{}.bin"],
)
def test_parts_open_as_one_from_their_folder_or_any_of_them(template, state, tmp_path):
    write(tmp_path, [{"model": part, "iteration": 5} for part in cut(state)], template)
    for source in (tmp_path, tmp_path / template.format(0), tmp_path / template.format(2)):
        with fx.open_checkpoint(source, parts=AXES) as checkpoint:
            assert_same(checkpoint, state)
            assert checkpoint.extras == {"iteration": 5}
            assert checkpoint["head.weight"].identity == checkpoint["embed.weight"].identity


def test_an_open_part_can_be_opened_again_with_the_others(state, tmp_path):
    write(tmp_path, cut(state))
    with fx.open_checkpoint(tmp_path / "consolidated.00.pth", select="layers.0") as first:
        assert_same(fx.read_state_dict(first, parts=AXES, select="wo"), {"weight": state["layers.0.wo.weight"]})
        assert np.asarray(first["wq.weight"]).shape == (3, 8)


def test_parts_on_a_server_are_sharded_across_their_seams(state, server):
    server.files |= {f"/m/consolidated.{rank:02}.pth": saved(part) for rank, part in enumerate(cut(state))}
    sharding = jax.NamedSharding(jax.make_mesh((2, 4), ("x", "y")), jax.P("x", "y"))
    params = fx.import_torch_ckpt(f"{server.url}/m", [fx.linear("*")], parts=AXES, select="layers.0", sharding=sharding)
    np.testing.assert_array_equal(params["params"]["wq"]["kernel"], state["layers.0.wq.weight"].T)


def test_copies_that_differ_are_an_error(state, tmp_path):
    parts = cut(state, 2)
    parts[1]["norm.weight"][5] += 1e-6
    write(tmp_path, parts)
    with pytest.raises(fx.CheckpointError, match=r"consolidated\.01\.pth: its norm\.weight differs"):
        fx.read_state_dict(tmp_path, parts=AXES)
    with pytest.raises(fx.CheckpointError, match=r"wq\.weight differs.*give its axis"):
        fx.read_state_dict(tmp_path, parts={"**.wq.weight": None} | {"**.wo.weight": 1}, select="layers")


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"**.wk.weight": 0}, "matches no tensor"),
        ({"**.wq.weight": 2} | {"**": 0}, "along axis 2"),
        (AXES | {"**.wq.weight": 1}, r"along axis 1: they are float32\[3, 8\]"),
        ({}, "the copies of layers.0.wq.weight differ"),
    ],
)
def test_axes_that_do_not_fit_are_refused(axes, message, state, tmp_path):
    with pytest.raises(fx.CheckpointError, match=message):
        fx.open_checkpoint(write(tmp_path, cut(state)), parts=axes)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_part_is_named(rank, state, tmp_path):
    (write(tmp_path, cut(state)) / f"consolidated.0{rank}.pth").unlink()
    with pytest.raises(fx.CheckpointError, match=rf"consolidated\.0{rank}\.pth is missing"):
        fx.open_checkpoint(tmp_path, parts=AXES)


@pytest.mark.parametrize("record", [{"mp_world_size": 3}, {"args": argparse.Namespace(tensor_model_parallel_size=3)}])
def test_a_missing_last_part_shows_where_the_count_is_recorded(record, state, tmp_path):
    write(tmp_path, [{"module": part} | record for part in cut(state)[:2]], "mp_rank_{:02}_model_states.pt")
    with pytest.raises(fx.CheckpointError, match="saved in 3 parts, but 2"):
        fx.open_checkpoint(tmp_path, parts=AXES)


def test_what_is_not_a_set_of_parts_is_refused(state, tmp_path):
    write(tmp_path, [state, state | {"extra": torch.ones(1)}])
    with pytest.raises(fx.CheckpointError, match="only one of them has extra"):
        fx.open_checkpoint(tmp_path, parts=AXES)
    write(tmp_path, cut(state), "mp_rank_{:02}_000/model_optim_rng.pt")
    with pytest.raises(fx.CheckpointError, match="pipeline"):
        fx.open_checkpoint(tmp_path / "mp_rank_00_000/model_optim_rng.pt", parts=AXES)
    with pytest.raises(fx.CheckpointError, match="joins files"):
        fx.open_checkpoint(state, parts=AXES)
    with pytest.raises(TypeError, match="maps patterns to axes"):
        fx.open_checkpoint(tmp_path, parts=2)


def test_the_command_line_takes_the_axes(state, tmp_path, capsys):
    options = [word for pattern, axis in AXES.items() for word in ("--parts", f"{pattern}={axis}")]
    assert main(["inspect", str(write(tmp_path, cut(state))), *options]) == 0
    shown = capsys.readouterr().out
    assert "[10, 8]" in shown
    assert "joined from 3 parts" in shown


@pytest.mark.parametrize("template", ["consolidated.{:02}.pth", "mp_rank_{:02}/model_optim_rng.pt"])
def test_one_part_of_several_is_not_imported_as_the_model(template, state, tmp_path):
    rules, first = [fx.param("**")], tmp_path / template.format(0)
    write(tmp_path, [state], template)
    assert fx.import_torch_ckpt(first, rules)["params"]["embed"]["weight"].shape == (10, 8)
    write(tmp_path, cut(state, 2), template)
    for source in (first, tmp_path / template.format(1)):
        with pytest.raises(fx.CheckpointError, match=r"one of several.*parts="):
            fx.import_torch_ckpt(source, rules)
    with fx.open_checkpoint(first) as part:
        assert fx.import_torch_ckpt(part, rules)["params"]["embed"]["weight"].shape == (5, 8)


@pytest.mark.parametrize(("count", "options"), [(2, {"parts": AXES}), (1, {})])
def test_llamas_checklist_shows_a_missing_last_part(count, options, state, tmp_path):
    write(tmp_path, cut(state)[:count])
    (tmp_path / "checklist.chk").write_text("".join(f"{'0' * 32}  consolidated.0{n}.pth\n" for n in range(3)))
    with pytest.raises(fx.CheckpointError, match=r"02\.pth is missing|one of several"):
        fx.import_torch_ckpt(tmp_path, [fx.param("**")], **options)
