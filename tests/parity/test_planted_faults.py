"""Each usual fault of a port is pinned to its layer, with its cause."""

import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.parity import twins
from tests.parity.twins import IMAGES, SEQUENCES, WIDTH, compare, dense, net_traces, nnx_module, torch_module

SWAPPED = [fx.linear("blocks.1.q", to="blocks.1.k"), fx.linear("blocks.1.k", to="blocks.1.q")]
UNFLIPPED = [fx.layer("up", {"weight": ("kernel", [fx.transpose(2, 3, 0, 1)]), "bias": "bias"})]
UNTRANSPOSED = [fx.layer("blocks.1.fc1", {"weight": ("kernel", [fx.rearrange("i o -> i o")]), "bias": "bias"})]
NO_BIAS = [fx.param("blocks.0.v.bias", [fx.apply(np.zeros_like)])]


def test_a_correct_port_is_clean():
    report = fx.compare_traces(*net_traces())
    assert (report.ok, report.first, report.hint, report.input_agreed) == (True, None, None, None)
    layers = [name for name, module in twins.TorchNet().named_modules() if hasattr(module, "weight")]
    assert set(report.compared) == {*layers, "blocks.0", "blocks.1", "<model>"}
    assert {"relu", "pool", "blocks.0.act", "blocks.1.drop"} < set(report.unmatched)


@pytest.mark.parametrize(
    ("fault", "rules", "first", "input_agreed", "hint"),
    [
        (None, UNTRANSPOSED, "blocks.1.fc1", True, "transposed"),
        ("gelu", [], "blocks.1.fc2", False, "gelu(x, approximate=False)"),
        ("epsilon", [], "blocks.1.norm", True, "epsilon=1e-05"),
        ("same", [], "stem", True, "padding=(1, 1)"),
        (None, UNFLIPPED, "up", True, "unflipped"),
        (None, SWAPPED, "blocks.1.q", True, "swapped"),
        ("valid", [], "stem", True, "padding='VALID'"),
        ("relu", [], "blocks.1.fc2", False, "and Flax relu(x)"),
        ("pool", [], "up", False, "MaxPool2d"),
        (None, NO_BIAS, "blocks.0.v", True, "bias"),
    ],
)
def test_a_fault_is_pinned(fault, rules, first, input_agreed, hint):
    report = fx.compare_traces(*net_traces(fault, rules))
    assert (report.ok, report.first, report.input_agreed) == (False, first, input_agreed)
    assert hint in report.hint
    assert f"The first to diverge is {first}." in str(report)


@pytest.mark.parametrize(("rules", "first"), [(UNTRANSPOSED, "blocks.1.fc1"), (UNFLIPPED, "up")])
def test_a_faulty_rule_does_not_excuse_its_own_layer(rules, first):
    assert fx.compare_traces(*net_traces(None, rules), rules).first == first


def test_rules_that_swap_query_and_key_fail_where_the_two_meet():
    report = fx.compare_traces(*net_traces(None, SWAPPED), SWAPPED)
    assert (report.first, report.input_agreed) == ("blocks.1.fc1", False)


def test_batch_norm_in_training_mode():
    with pytest.warns(UserWarning, match=r"training mode \(bn\)"):
        report = fx.compare_traces(*net_traces("training"))
    assert (report.first, report.input_agreed) == ("bn", True)
    assert "use_running_average=True" in report.hint


@pytest.mark.parametrize("fault", ["gelu", "epsilon"])
def test_a_tolerance_of_the_users_own_is_the_only_judge(fault):
    report = fx.compare_traces(*net_traces(fault), rtol=1e-2)
    assert report.ok
    assert "The tolerance lets a fault pass at blocks.1." in str(report)


def test_a_fault_that_the_users_tolerance_lets_pass_is_the_hint_for_a_later_failure():
    report = fx.compare_traces(*net_traces("gelu", [fx.param("head.bias", [fx.apply(np.zeros_like)])]), rtol=1e-2)
    assert report.first == "head"
    assert "exact GELU" in report.hint


def test_a_wrong_gelu_is_found_below_the_tolerance():
    original = twins.randomized(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)))
    original[2].bias.data += 20
    model = fx.import_torch_ckpt(original.state_dict(), like=nnx.Sequential(dense(), nnx.gelu, dense()))
    report = fx.compare_traces(fx.record_torch(original, torch.tensor(SEQUENCES)), fx.record_flax(model, SEQUENCES))
    assert max(row.relative for row in report.rows) < 1e-4
    assert report.first == "2"
    assert "exact GELU" in report.hint


def test_a_wrong_gelu_is_found_behind_a_gate():
    layers = {name: nn.Linear(8, 8) for name in "abc"}
    original = torch_module(lambda m, x: m.c(nn.functional.gelu(m.a(x)) * m.b(x)), **layers)
    model = nnx_module(lambda m, x: m.c(nnx.gelu(m.a(x)) * m.b(x)), a=dense(), b=dense(), c=dense())
    report = compare(original, model, SEQUENCES)
    assert report.first == "c"
    assert "exact GELU" in report.hint


def test_a_wrong_gelu_module_is_itself_the_layer():
    model = nnx.Sequential(dense(), nnx_module(lambda m, x: nnx.gelu(x)), dense())
    report = compare(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)), model, SEQUENCES)
    assert (report.first, report.input_agreed) == ("1", True)
    assert "exact GELU" in report.hint


def test_a_wrong_kernel_is_not_called_transposed():
    rules = [fx.param("blocks.0.fc1.weight", [fx.flip(0)], to="blocks.0.fc1.kernel")]
    report = fx.compare_traces(*net_traces(None, rules))
    assert (report.first, report.hint) == ("blocks.0.fc1", None)


def test_a_fault_in_a_branch_that_barely_counts_still_fails():
    original = torch_module(lambda m, x: x + 1e-7 * m.fc(x), fc=nn.Linear(8, 8))
    model = nnx_module(lambda m, x: x + 1e-7 * m.fc(x), fc=dense())
    assert compare(original, model, SEQUENCES, [fx.linear("fc", stored="in_out")]).first == "fc"


def test_a_flatten_in_another_order():
    original = torch_module(lambda m, x: m.fc(m.conv(x).flatten(1)), conv=nn.Conv2d(3, 2, 4, 4), fc=nn.Linear(32, 3))
    model = twins.linen_module(
        lambda m, x: linen.Dense(3, name="fc")(linen.Conv(2, (4, 4), 4, name="conv")(x).reshape(len(x), -1))
    )
    x = twins.channels_first(IMAGES)
    report = compare(original, model, IMAGES, [fx.linear("fc", layout="o (c s) -> (c s) o", c=2)], torch_input=x)
    assert (report.first, report.input_agreed) == ("fc", False)
    assert "layout=" in report.hint
    assert compare(original, model, IMAGES, [fx.linear("fc", layout="o (c s) -> (s c) o", c=2)], torch_input=x).ok


def test_query_and_key_swapped_in_packed_attention():
    original = torch_module(lambda m, x: m.attn(x, x, x)[0], attn=nn.MultiheadAttention(WIDTH, 2, batch_first=True))
    attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=nnx.Rngs(0))
    model = fx.import_torch_ckpt(
        twins.randomized(original).state_dict(), like=nnx_module(lambda m, x: m.attn(x), attn=attention)
    )
    model.attn.query, model.attn.key = model.attn.key, model.attn.query
    report = fx.compare_traces(fx.record_torch(original, torch.tensor(SEQUENCES)), fx.record_flax(model, SEQUENCES))
    assert (report.first, report.input_agreed) == ("attn", True)
    assert "swapped" in report.hint


class TorchAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 2
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        parts = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.q_proj, self.k_proj, self.v_proj))
        return self.out_proj(nn.functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_wrong_number_of_heads_is_named(is_packed):
    if is_packed:
        original = torch_module(lambda m, x: m.attn(x, x, x)[0], attn=nn.MultiheadAttention(WIDTH, 2, batch_first=True))
    else:
        original = torch_module(lambda m, x: m.attn(x), attn=TorchAttention())
    model = nnx_module(lambda m, x: m.attn(x), attn=nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=nnx.Rngs(0)))
    assert "2 heads in PyTorch and 4 in Flax" in compare(original, model, SEQUENCES).hint


def test_attention_written_by_hand_gets_pytorchs_number_of_heads():
    def attend(m, x):
        parts = (layer(x).reshape(*x.shape[:2], 4, -1) for layer in (m.q_proj, m.k_proj, m.v_proj))
        return m.out_proj(nnx.dot_product_attention(*parts).reshape(x.shape))

    model = nnx_module(attend, q_proj=dense(), k_proj=dense(), v_proj=dense(), out_proj=dense())
    report = compare(TorchAttention(), model, SEQUENCES)
    assert (report.first, report.input_agreed) == ("out_proj", False)
    assert "number of heads (PyTorch has 2)" in report.hint


def test_rules_that_swap_two_projections_are_named():
    model = nnx_module(lambda m, x: m.attn(x), attn=nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=nnx.Rngs(0)))
    rules = [fx.attention("attn", qkv=["k_proj", "q_proj", "v_proj"])]
    report = compare(torch_module(lambda m, x: m.attn(x), attn=TorchAttention()), model, SEQUENCES, rules)
    assert "send attn.q_proj to attn.key" in report.hint


def test_a_layer_that_flax_lacks_is_named_even_just_after_attention():
    layers = {"attn": TorchAttention(), "scale": nn.Linear(WIDTH, WIDTH), "fc": nn.Linear(WIDTH, WIDTH)}
    original = torch_module(lambda m, x: m.fc(m.scale(m.attn(x))), **layers)
    attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=nnx.Rngs(0))
    report = compare(
        original, nnx_module(lambda m, x: m.fc(m.attn(x)), attn=attention, fc=dense()), SEQUENCES, [fx.skip("scale")]
    )
    assert report.first == "fc"
    assert "PyTorch runs scale, which has weights and no twin" in report.hint


def test_forgotten_rules_are_suspected():
    original = twins.randomized(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2))))
    model = nnx_module(lambda m, x: m.b(m.a(x)), a=dense(), b=dense())
    report = fx.compare_traces(fx.record_torch(original, torch.tensor(SEQUENCES)), fx.record_flax(model, SEQUENCES))
    assert "pass the rules of the import" in report.hint
    assert "Most layers have no twin" in str(report)


def test_two_different_inputs_are_suspected():
    original = twins.randomized(nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    model = fx.import_torch_ckpt(original.state_dict(), like=nnx.Sequential(dense()))
    report = fx.compare_traces(fx.record_torch(original, torch.tensor(SEQUENCES)), fx.record_flax(model, SEQUENCES + 1))
    assert "the same input" in report.hint


@pytest.mark.parametrize(
    ("millionths", "first", "is_rounding"),
    [
        ([2, 8, 30, 110, 400], None, False),
        ([2, 8, 30, 110, 400, 1500], "5", True),
        ([2, 8, 30, 110, 900], "4", False),
        ([1, 1, 50, 70, 150], "4", False),
    ],
)
def test_the_default_tolerance_follows_only_an_error_that_never_jumps(millionths, first, is_rounding):
    class Constant(nn.Module):
        def __init__(self, value):
            super().__init__()
            self.value = nn.Parameter(torch.full((2,), value))

        def forward(self, x):
            return self.value

    a, b = (
        fx.record_torch(nn.Sequential(*map(Constant, values)).eval(), torch.ones(2))
        for values in ([1.0] * len(millionths), [1 + error / 1e6 for error in millionths])
    )
    report = fx.compare_traces(a, b)
    assert (report.first, "rounding" in (report.hint or "")) == (first, is_rounding)
    assert ("From 3 on, the tolerance follows" in str(report)) == report.ok
    assert not fx.compare_traces(a, b, rtol=1e-4).ok
