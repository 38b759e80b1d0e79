"""Leniency never parts a tensor from what gives it its meaning."""

import numpy as np
import pytest
import torch
from flax import nnx

import fluximport as fx
from tests.support import normal, randomized

CODES, SCALE = np.full((4, 4), 96, np.int8), np.float32([0.01])


@pytest.mark.parametrize(
    ("source", "rules", "scale"),
    [
        ({"qk.weight": CODES}, [fx.split("qk", ["q", "k"]), fx.linear("*")], "qk.weight_scale"),
        ({"q.weight": CODES, "k.weight": CODES}, [fx.concat(["q", "k"], "qk"), fx.linear("qk")], "k.SCB"),
        ({"a.in_proj_weight": CODES}, [fx.param("a.in_proj_weight")], "a.in_proj_weight_scale"),
        ({"a.in_proj_weight": CODES}, [fx.split("a.in_proj", ["q", "k"]), fx.linear("*")], "a.in_proj_scale"),
        ({"e.gate_up_proj": CODES[None]}, [fx.param("e.gate_up_proj")], "e.gate_up_proj_scale"),
        ({"e.w_blocks": CODES.view(np.uint8)}, [fx.param("e.w_blocks")], "e.w_scales"),
        ({"a.weight": CODES.view(np.uint8)}, [fx.linear("a")], "a.weight.absmax"),
        ({"a.weight": CODES}, [fx.linear("a")], "a.quantizer.scale"),
        ({"a.weight": CODES}, [fx.tie("b.weight", "a.weight"), fx.linear("b")], "a.weight_scale"),
        ({"h.0.weight": CODES}, [fx.linear("h.0"), fx.stack("h.{i}", "h")], "h.0.weight_scale_inv"),
    ],
)
def test_codes_never_lose_their_scale(source, rules, scale):
    with pytest.raises(fx.RuleError, match="may hold the scale") as caught:
        fx.plan_import(source | {scale: SCALE}, rules, unused="ignore")
    assert [problem.source for problem in caught.value.problems if problem.kind == "lost_scale"] == [scale]
    assert fx.plan_import(source | {scale: SCALE}, [fx.skip(scale), *rules], unused="ignore").rows


def test_what_only_lies_near_eight_bit_data_may_still_be_ignored():
    source = {"a.weight": CODES, "a.bias": normal(4), "a.sub.weight": normal(2), "b.mask": CODES > 0, "b.x": SCALE}
    plan = fx.plan_import(source, [fx.param("a.weight"), fx.param("b.mask")], unused="ignore")
    assert plan.unused == ["a.bias", "a.sub.weight", "b.x"]
    with pytest.raises(fx.RuleError, match="may hold the scale"):
        fx.plan_import({"e.w1": CODES, "e.s1": SCALE}, [fx.param("e.w1")], unused="ignore")


@pytest.mark.parametrize("affine", [True, False])
def test_the_running_statistics_of_an_instance_norm_are_not_advised_away(affine):
    layers = {"fc": torch.nn.Linear(3, 3), "norm": torch.nn.InstanceNorm1d(3, affine=affine, track_running_stats=True)}
    weights, rngs = randomized(torch.nn.ModuleDict(layers)).state_dict(), nnx.Rngs(0)
    del weights["norm.num_batches_tracked"]
    like = nnx.Dict(
        fc=nnx.Linear(3, 3, rngs=rngs), norm=nnx.InstanceNorm(3, use_scale=affine, use_bias=affine, rngs=rngs)
    )
    with pytest.raises(fx.RuleError, match="BatchNorm") as caught:
        fx.plan_import(weights, like=like)
    assert "ignore" not in str(caught.value)
    with pytest.raises(fx.RuleError, match="normalises with it in eval mode"):
        fx.plan_import(weights, like=like, unused="ignore")


def test_a_whole_unused_batch_norm_may_be_ignored():
    weights = torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 3), "aux": torch.nn.BatchNorm1d(3)}).state_dict()
    assert len(fx.plan_import(weights, [fx.linear("fc")], unused="ignore").unused) == 5
