"""The file that discovery writes, from Python and from the command line."""

import runpy
import subprocess
import sys

import pytest
import torch
from flax import linen as nn
from torch import nn as tn

import fluximport as fx
from fluximport.cli.main import main
from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, compact
from tests.support import normal

MODEL = "import numpy, fluximport as fx, flax.linen as nn\nlike = fx.blueprint(nn.Dense({}), numpy.zeros((1, 4)))\n"


@pytest.fixture
def pair():
    return Pair(tn.Sequential(tn.Linear(4, 4)), (normal(5, 4),), nn.Dense(4))


@pytest.fixture
def command(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(pair.module.state_dict(), "m.pt")
    pair.trace().save("trace.safetensors")
    (tmp_path / "model.py").write_text(MODEL.format(4))
    return ["discover", "m.pt", "--trace", "trace.safetensors", "--like", "model.py:like"]


def test_the_saved_file_defines_the_rules_that_were_verified(pair, tmp_path):
    found = pair.discover()
    found.save(tmp_path / "rules.py")
    rules = runpy.run_path(tmp_path / "rules.py")["RULES"]
    assert repr(rules) == repr(found.rules)
    pair.check(rules)


def test_saving_replaces_no_other_file(pair, tmp_path):
    (path := tmp_path / "model.py").write_text("mine")
    with pytest.raises(fx.CheckpointError, match=r"model\.py"):
        pair.discover().save(path)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    "change",
    [lambda text: text.replace("]", "    fx.skip('x'),\n]"), lambda text: text + "# mine\n", lambda _: "RULES = []\n"],
)
def test_a_file_that_was_edited_by_hand_is_never_replaced(pair, command, tmp_path, change):
    found, path = pair.discover(), tmp_path / "rules.py"
    found.save(path)
    path.write_text(edited := change(path.read_text()))
    with pytest.raises(fx.CheckpointError, match="by hand"):
        found.save(path)
    assert main([*command, "--out", "rules.py", "--force"]) == 1
    assert path.read_text() == edited


def test_the_command_keeps_the_rules_it_is_given(command, tmp_path):
    (tmp_path / "mine.py").write_text("import fluximport as fx\nRULES = [fx.param('0.bias', to='bias')]\n")
    assert main([*command, "--rules", "mine.py", "--out", "rules.py"]) == 0
    assert repr(runpy.run_path("rules.py")["RULES"]) == "[param('0.bias', to='bias'), linear('0', to='')]"


@pytest.mark.parametrize("name", ['"); raise SystemExit("', "a'\"\\\nraise SystemExit\n#\x1b[2J", "é😀\u2028", "a{i}*"])
def test_names_from_the_file_stay_text(pair, tmp_path, name):
    source = {f"{name}.{key}": tensor for key, tensor in pair.module.state_dict().items()} | {f"x{name}": torch.ones(7)}
    found = pair.discover(source)
    found.save(tmp_path / "rules.py")
    rules = runpy.run_path(tmp_path / "rules.py")["RULES"]
    assert "\x1b" not in str(found)
    # No pattern can spell a name that holds a pattern's own characters.
    assert found.ok == ("*" not in name)
    if found.ok:
        pair.check(rules, source)


def test_the_command_works_without_pytorch(pair, command):
    code = "import sys; sys.modules['torch'] = None; from fluximport.cli.main import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", code, *command, "--out", "rules.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout[:9]) == (0, "Verified:"), done.stderr
    pair.check(runpy.run_path("rules.py")["RULES"])


def test_the_command_fails_where_nothing_is_verified(command, tmp_path, capsys):
    (tmp_path / "model.py").write_text(MODEL.format(40))
    assert main([*command, "--out", "rules.py"]) == 1
    assert "Not verified" in capsys.readouterr().out
    assert not (tmp_path / "rules.py").exists()


@pytest.mark.parametrize("out", ["m.pt", "trace.safetensors", "model.py"])
@pytest.mark.parametrize("force", [[], ["--force"]])
def test_the_command_never_replaces_an_input(command, tmp_path, out, force):
    before = (tmp_path / out).read_bytes()
    assert main([*command, "--out", out, *force]) == 1
    assert (tmp_path / out).read_bytes() == before


def test_the_command_shows_no_bar_in_a_pipe_and_the_function_shows_one_on_request(pair, command, capsys):
    assert main(command) == 0
    assert not capsys.readouterr().err
    fx.discover_rules(pair.module.state_dict(), pair.trace(), like=pair.like, progress=True)
    assert "2/2" in capsys.readouterr().err


def test_numbers_that_run_across_two_lists_of_blocks_get_a_comment():
    def stage():
        return tn.Sequential(*(Net(lambda m, x: m.fc(x).tanh(), fc=tn.Linear(4, 4)) for _ in range(2)))

    def model(_, x):
        for _ in range(4):
            x = nn.tanh(nn.Dense(4)(x))
        return x

    found = Pair(tn.Sequential(stage(), stage()), (normal(5, 4),), compact(model)).discover()
    assert found.ok
    assert "fit only this model's depths" in str(found)
