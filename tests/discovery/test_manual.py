"""What docs/discovery.md promises of the report, the rule file and its use on another model."""

import re
import runpy

import numpy as np
import pytest
import torch
from flax import linen as nn
from torch import nn as tn

import fluximport as fx
from fluximport.cli.main import main
from tests.discovery.other_models import Net
from tests.discovery.pair import Pair, compact
from tests.support import normal


def stages(*depths):
    def stage(depth):
        return tn.Sequential(*(Net(lambda m, x: m.fc(x).tanh(), fc=tn.Linear(4, 4)) for _ in range(depth)))

    def model(_, x):
        for _ in range(sum(depths)):
            x = nn.tanh(nn.Dense(4)(x))
        return x

    return Pair(tn.Sequential(*map(stage, depths)), (normal(5, 4),), compact(model))


@pytest.mark.parametrize("depths", [(3, 3), (1, 3), (3, 1), (1, 2)])
def test_rules_that_hold_the_toys_depths_refuse_others(depths):
    rules = stages(2, 2).discover().rules
    with pytest.raises(fx.RuleError, match="Missing from the file"):
        stages(*depths).check(rules)


def test_a_rule_file_replaces_an_earlier_one(tmp_path):
    for pair in (stages(1), stages(2)):
        pair.discover().save(tmp_path / "rules.py")
        pair.check(runpy.run_path(tmp_path / "rules.py")["RULES"])


def test_an_epsilon_below_the_limit_passes_and_is_noted():
    module = tn.Sequential(tn.Linear(16, 16), tn.LayerNorm(16))
    found = Pair(module, (normal(5, 16),), compact(lambda _, x: nn.LayerNorm(1e-6)(nn.Dense(16)(x)))).discover()
    assert found.ok, found
    assert "1e-05 in PyTorch, and the JAX model has 1e-06" in str(found)


def test_the_command_writes_the_rules_it_has_though_they_are_not_verified(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pair = Pair(tn.Sequential(tn.Linear(4, 4)), (normal(5, 4),), nn.Sequential([nn.Dense(4), nn.log_softmax]))
    torch.save(pair.module.state_dict(), "m.pt")
    pair.trace().save("trace")
    (tmp_path / "model.py").write_text(
        "import numpy, fluximport as fx, flax.linen as nn\n"
        "like = fx.blueprint(nn.Sequential([nn.Dense(4), nn.log_softmax]), numpy.zeros((1, 4)))\n"
    )
    assert main(["discover", "m.pt", "--trace", "trace", "--like", "model.py:like", "--out", "rules.py"]) == 1
    params = fx.import_torch_ckpt("m.pt", runpy.run_path("rules.py")["RULES"], like=pair.like)["params"]
    np.testing.assert_array_equal(params["layers_0"]["kernel"], pair.module[0].weight.detach().T)


@pytest.mark.parametrize(("size", "is_verified"), [(1, True), (0.01, False)])
def test_the_epsilon_of_a_norm_on_the_input_is_named(size, is_verified):
    module = tn.Sequential(tn.LayerNorm(16), tn.Linear(16, 3))
    found = Pair(module, (size * normal(5, 16),), compact(lambda _, x: nn.Dense(3)(nn.LayerNorm(1e-6)(x)))).discover()
    assert found.ok == is_verified, found
    assert re.search("1e-05 in PyTorch.* 1e-06", str(found)), found
