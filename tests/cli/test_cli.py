"""`draft`, `convert` and `export`, as a user runs them."""

import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from fluximport.cli.main import main
from tests.layer_cases import CASES
from tests.support import assert_same_trees, normal, randomized

RULES = """
import fluximport as fx
from flax import nnx

RULES = [fx.linear("{i}", to="layers.{i}")]
OTHER = [fx.linear("1")]

def like():
    return nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(0)) for _ in range(2)))
"""


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_rules.py").write_text(RULES)
    weights = randomized(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))).state_dict()
    torch.save({"state_dict": weights}, "m.pt")
    return weights


@pytest.mark.parametrize("out", ["p.safetensors", "orbax"])
@pytest.mark.parametrize("mapping", ["--rules my_rules.py", "--rules my_rules:RULES", "--like my_rules.py:like"])
def test_convert_and_export_make_a_round_trip(weights, out, mapping):
    assert main(f"convert m.pt {out} {mapping}".split()) == 0
    np.testing.assert_array_equal(jax.tree.leaves(fx.load_params(out))[-1], weights["1.weight"].T)
    torch.save({name: torch.zeros_like(tensor) for name, tensor in weights.items()}, "zeros.pt")
    assert main(f"export {out} back.pt --template zeros.pt {mapping}".split()) == 0
    torch.testing.assert_close(torch.load("back.pt"), weights, rtol=0, atol=0)


def test_an_output_is_replaced_only_with_force(weights, tmp_path, capsys):
    (out := tmp_path / "p.safetensors").write_text("old")
    command = ["convert", "m.pt", "p.safetensors", "--rules", "my_rules.py", "--dtype", "bf16"]
    assert main(command) == 1
    assert main([*command, "--dry-run"]) == 0
    assert out.read_text() == "old"
    printed = capsys.readouterr()
    assert "--force" in printed.err
    assert "params/layers_{0..1}/kernel" in printed.out
    assert main([*command, "--force"]) == 0
    assert {leaf.dtype.name for leaf in jax.tree.leaves(fx.load_params(out))} == {"bfloat16"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m.pt --rules my_rules.py:OTHER", "Unused tensors (2)"),
        ("m.pt --rules my_rules.py:NONE", "defines no NONE"),
        ("m.pt --rules absent.py", "no such file"),
        ("m.pt --rules broken.py", "broken.py, line 2: NameError"),
        ("m.pt --like my_rules.py", "say which name"),
        ("absent.pt --rules my_rules.py", "absent.pt"),
    ],
)
def test_an_error_is_a_message_and_status_1(weights, tmp_path, capsys, arguments, cause):
    (tmp_path / "broken.py").write_text("\nRULES = [fx.linear('a')]")
    source, *options = arguments.split()
    assert main(["convert", source, "p.safetensors", *options]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("arguments", ["", "convert m.pt out", "convert m.pt out --rules my_rules.py --dtype int8"])
def test_wrong_usage_is_status_2(weights, arguments):
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    assert exit.value.code == 2


@pytest.mark.parametrize("out", ["p.safetensors", "orbax"])
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_in_the_middle_leaves_the_old_output_whole(weights, tmp_path, out, stop):
    fx.save_params({"old": normal(2)}, out)
    (tmp_path / "stop.py").write_text(
        "import os, signal, time, fluximport as fx\n"
        # A shell's background job, and so each of its children, starts with this signal ignored.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def stop(x):\n"
        "    if x.any():\n"
        f"        os.kill(os.getpid(), {int(stop)})\n"
        "        time.sleep(0.5)\n"
        "    return x\n"
        "RULES = [fx.param('1.weight', [fx.apply(stop)]), fx.linear('*')]\n"
    )
    command = [sys.executable, "-m", "fluximport", "convert", "m.pt", out, "--rules", "stop.py", "--force"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (130 if stop == signal.SIGINT else -stop), done.stderr
    assert "Traceback" not in done.stderr
    assert_same_trees(fx.load_params(out), {"old": normal(2)})


def drafted(tmp_path, capsys, weights):
    torch.save(weights, tmp_path / "m.pt")
    assert main(["draft", str(tmp_path / "m.pt")]) == 0
    exec(text := capsys.readouterr().out, namespace := {})
    return text, namespace["RULES"]


@pytest.mark.parametrize(
    "name", ["linear", "conv2d in 2 groups", "weight norm", "legacy weight norm", "batch norm", "rms norm", "lstm cell"]
)
def test_a_draft_matches_the_rules_written_by_hand(tmp_path, capsys, name):
    weights = CASES[name].torch_model().state_dict()
    rules = drafted(tmp_path, capsys, weights)[1]
    assert_same_trees(fx.import_torch_ckpt(weights, rules), fx.import_torch_ckpt(weights, CASES[name].rules))


def test_a_draft_is_short_and_marks_its_guesses(tmp_path, capsys):
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(5, 8),
            "blocks": nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(12)),
            "head": nn.Sequential(nn.ConvTranspose1d(2, 3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.RNN(3, 3)),
        }
    )
    text, rules = drafted(tmp_path, capsys, model.state_dict())
    assert 'fx.linear("blocks.{i}.linear1"),\n' in text
    assert 'fx.conv_transpose("head.0"),\n' in text
    assert 'fx.embedding("embed"),  # guess' in text
    assert 'fx.attention("blocks.{i}.self_attn", heads=1),  # guess' in text
    assert len(rules) < 15
    assert not fx.plan_import(model.state_dict(), rules).unmatched_rules


def test_a_draft_marks_a_linear_layer_after_a_flatten(tmp_path, capsys):
    model = nn.ModuleDict({"conv": nn.Conv2d(1, 4, 3), "fc": nn.Linear(36, 5), "head": nn.Linear(5, 2)})
    text = drafted(tmp_path, capsys, model.state_dict())[0]
    assert 'fx.linear("fc"),  # guess: if Flax flattens' in text
    assert 'fx.linear("head"),\n' in text


def test_a_draft_offers_attention_for_separate_projections(tmp_path, capsys):
    weights = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("q_proj", "k_proj", "v_proj", "o_proj")}).state_dict()
    (line,) = (line for line in drafted(tmp_path, capsys, weights)[0].splitlines() if "attention" in line)
    assert line.startswith('    fx.linear("q_proj"),')
    advised = eval(line.partition("put first ")[2].replace("qkv=", "heads=2, qkv="))
    assert fx.import_torch_ckpt(weights, [advised])["params"]["out"]["kernel"].shape == (2, 4, 8)


def test_names_in_a_draft_stay_text(tmp_path, capsys):
    names = ['a"), open("marker", "w"), ("', "b\nimport os", "c{i}*\\", "d..e", "é"]
    weights = {f"{name}.weight": torch.ones(2, 3) for name in names} | {"ghost": torch.ones(1, device="meta")}
    rules = drafted(tmp_path, capsys, weights)[1]
    assert len(fx.plan_import(tmp_path / "m.pt", rules).rows) == len(names)


def test_every_public_checkpoint_gets_a_draft_that_runs(shared, capsys):
    paths = [
        p for p in (shared / "checkpoints/public").rglob("*") if p.suffix in (".pt", ".pth", ".bin", ".safetensors")
    ]
    assert len(paths) > 200
    for path in paths:
        if path.name.startswith("ordered_dict."):  # These hold no tensor.
            continue
        assert main(["draft", str(path), "--raw"]) == 0
        exec(capsys.readouterr().out, namespace := {})
        try:
            problems = fx.plan_import(path, namespace["RULES"], raw=True).problems
        except fx.RuleError as error:
            problems = error.problems
        # A draft cannot know the order of a flatten, so that is left for the user or a blueprint to settle.
        assert {problem.facts.get("cause") for problem in problems} <= {"possible_flatten"}


def test_float64_is_not_quietly_written_as_float32(weights, tmp_path, capsys):
    (tmp_path / "all.py").write_text("import fluximport as fx\nRULES = [fx.linear('*')]")
    assert main(["convert", "m.pt", "p.safetensors", "--rules", "all.py", "--dtype", "float64"]) == 1
    assert "JAX_ENABLE_X64=1" in capsys.readouterr().err
