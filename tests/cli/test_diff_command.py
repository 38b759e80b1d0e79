"""`fluximport diff` on traces and on checkpoints."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from safetensors.numpy import save_file

import fluximport as fx
from fluximport.cli.main import main
from tests.support import normal

X = normal(2, 3, 4, 5)


@pytest.fixture
def diff(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["diff", *arguments]), "".join(capsys.readouterr()))


def test_traces_pair_through_rules_and_names(diff, tmp_path):
    fx.Trace({"fc": X, "out": X}).save("a")
    fx.Trace({"dense": np.moveaxis(X, 1, -1), "end": X + 1}).save("b")
    (tmp_path / "rules.py").write_text("import fluximport as fx\nRULES = [fx.linear('fc', to='dense')]\n")
    status, text = diff("a", "b", "--rules", "rules.py")
    assert (status, text.splitlines()[-1]) == (0, "All 1 compared outputs agree.")
    status, text = diff("a", "b", "--rules", "rules.py", "--name", "out=end")
    assert (status, "1 of 2 compared outputs differ. The first to diverge is out." in text) == (1, True)
    assert diff("a", "b", "--name", "out=end", "--atol", "1.1")[0] == 0
    status, text = diff("a", "b")
    assert (status, text[:41]) == (1, "error: the traces have nothing to compare")


def test_plain_files_are_checkpoints_unless_called_traces(diff):
    save_file({"conv": X}, "a")
    save_file({"conv": np.moveaxis(X, 1, -1).copy()}, "b")
    status, text = diff("a", "b")
    assert status == 1
    assert "shape [2, 3, 4, 5] against [2, 4, 5, 3]" in text
    assert diff("a", "b", "--traces")[0] == 0


def test_checkpoints_in_different_formats_are_equal(diff):
    torch.save({"state_dict": {"module.w": torch.tensor(X), "module.none": torch.ones(0, 2)}, "epoch": 3}, "a")
    save_file({"w": X, "none": np.ones((0, 2), np.float32)}, "b")
    assert diff("a", "b") == (0, "All 2 tensors agree.\n")


@pytest.mark.parametrize(
    ("change", "problem", "is_tolerated"),
    [
        ({"w": np.nextafter(X, 9, dtype=np.float32)}, "differs", True),
        ({"w": X.astype(np.float64)}, "float32 against float64", True),
        ({"w": X * np.float32("nan")}, "NaN", False),
        ({"extra": X}, "only in the second", False),
    ],
)
def test_any_difference_between_checkpoints_counts(diff, change, problem, is_tolerated):
    save_file({"w": X, "same": X}, "a")
    save_file({"w": X, "same": X} | change, "b")
    status, text = diff("a", "b")
    assert (status, problem in text, "same" in text) == (1, True, False)
    assert diff("a", "b", "--rtol", "1e-5")[0] == (0 if is_tolerated else 1)


def test_a_difference_in_the_last_slab_of_a_large_tensor(diff):
    large = np.zeros((3, 1 << 20), np.uint8)
    save_file({"w": large}, "a")
    large[-1, -1] = 1
    save_file({"w": large.astype(np.float16)}, "b")
    assert (diff("a", "b", "--atol", "0.5")[0], diff("a", "b", "--atol", "1")[0]) == (1, 0)


def test_a_selection_meets_its_export(diff):
    save_file({"encoder.w": X, "decoder.w": X + 1}, "whole")
    save_file({"w": X}, "part")
    assert diff("whole", "part", "--select", "encoder") == (0, "All 1 tensors agree.\n")
    assert diff("whole", "part", "--select", "decoder")[0] == 1
    assert "matches no subtree" in diff("whole", "part", "--select", "encodr")[1]


def test_an_orbax_folder_meets_its_safetensors(diff):
    for path in ("folder", "file.safetensors"):
        fx.save_params({"params": {"w": X}}, path)
    assert diff("folder", "file.safetensors") == (0, "All 1 tensors agree.\n")


def test_names_stay_text_in_the_table_and_the_plot(diff):
    names = ["\x1b[2J", r"$\bad{$", "nan", "shape"]
    fx.Trace(dict.fromkeys(names, X)).save("a")
    fx.Trace(dict(zip(names, [X, X + 1, X * np.nan, X[:1]], strict=True))).save("b")
    status, text = diff("a", "b", "--plot", "plots/error.png")
    assert (status, "\x1b" in text, r"\x1b[2J" in text) == (1, False, True)
    red, green, *_ = np.moveaxis(imread("plots/error.png"), -1, 0)
    assert ((red > 0.8) & (green < 0.2)).any()


def test_a_plot_that_cannot_be_drawn_says_why(diff, monkeypatch):
    fx.Trace({"x": X}).save("a")
    status, text = diff("a", "a", "--plot", "error.txt")
    assert (status, "ends in one of" in text) == (1, True)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, text = diff("a", "a", "--plot", "error.png")
    assert (status, "pip install matplotlib" in text) == (1, True)


def test_a_key_meets_its_export_and_no_option_is_ignored(diff):
    torch.save({"model": {"w": torch.tensor(X + 1)}, "model_ema": {"w": torch.tensor(X)}}, "run.pt")
    torch.save({"model": {"w": torch.tensor(X)}}, "other.pt")
    save_file({"w": X}, "flat")
    fx.save_params({"w": X}, "folder")
    assert diff("run.pt", "flat", "--key", "model_ema")[0] == 0
    assert "no key='model_ema'" in diff("run.pt", "other.pt", "--key", "model_ema")[1]
    assert "do not apply" in diff("folder", "folder", "--select", "w")[1]


def test_only_a_part_that_one_side_lacks_is_passed_over(diff):
    torch.save({"net.w": torch.ones(2), "w": torch.zeros(2)}, "clash.pt")
    torch.save({"w": torch.zeros(2)}, "flat.pt")
    assert "collide" in diff("clash.pt", "flat.pt", "--strip-prefix", "net")[1]
    weights = {"encoder.w": torch.ones(2), "head.w": torch.zeros(2)}
    torch.save({"ema": weights, "model": {"w": torch.zeros(2)}}, "run.pt")
    torch.save(weights, "ema.pt")
    assert diff("run.pt", "ema.pt", "--key", "ema", "--select", "encoder") == (0, "All 1 tensors agree.\n")


def test_an_adapter_is_merged_into_the_first_side_alone(diff):
    sample = Path(__file__).parents[1] / "checkpoint/samples/lora/gpt2"
    merged = fx.read_state_dict(sample / "base", adapter=sample)
    torch.save({name: torch.from_numpy(array) for name, array in merged.items()}, "merged.pt")
    assert diff(str(sample / "base"), "merged.pt")[0] == 1
    assert diff(str(sample / "base"), "merged.pt", "--adapter", str(sample))[0] == 0


def test_parts_meet_their_joined_copy(diff):
    whole = torch.rand(4, 2)
    torch.save({"w": whole}, "whole.pt")
    Path("cut").mkdir()
    for rank in range(2):
        torch.save({"w": whole.chunk(2)[rank].clone()}, f"cut/consolidated.0{rank}.pth")
    assert diff("whole.pt", "cut", "--parts", "w=0")[0] == 0
    assert "matches no tensor" in diff("whole.pt", "cut/consolidated.00.pth", "--parts", "v=0")[1]
    assert "--parts is for" in diff("whole.pt", "whole.pt", "--parts", "w=0")[1]
