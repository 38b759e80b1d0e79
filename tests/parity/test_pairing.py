"""Outputs pair up through the rules, and what does not correspond is left unmatched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fluximport as fx
from tests.parity import twins
from tests.parity.twins import IMAGES, SEQUENCES, WIDTH, compare, dense, linen_module, nnx_module, torch_module
from tests.support import normal, randomized

STACK = [fx.stack("blocks.{i}", "blocks")]
BLOCK_LAYERS = {f"blocks.{i}.{name}" for i in range(3) for name in ("norm", "q", "k", "v", "fc1", "fc2")}


def linear(outputs=WIDTH):
    return nn.Linear(WIDTH, outputs)


def three_blocks():
    return torch_module(lambda m, x: m.blocks(x), blocks=nn.Sequential(*(twins.TorchBlock() for _ in range(3))))


def linen_scan(transform):
    scanned = linen.scan(
        transform(twins.LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
    )
    return linen_module(lambda m, x: scanned(name="blocks")(x, None)[0])


def nnx_scan(transform):
    run = nnx.scan(transform(lambda x, block: block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return nnx_module(lambda m, x: run(x, m.blocks), blocks=nnx.vmap(twins.Block)(nnx.Rngs(0).split(3)))


@pytest.mark.parametrize(
    ("build", "transform"),
    [
        (linen_scan, lambda f: f),
        (linen_scan, linen.remat),
        (linen_scan, linen.jit),
        (nnx_scan, lambda f: f),
        (nnx_scan, nnx.remat),
        (nnx_scan, nnx.jit),
    ],
)
def test_each_turn_of_a_scan_meets_its_layer(build, transform):
    report = compare(three_blocks(), build(transform), SEQUENCES, STACK)
    assert report.ok
    assert set(report.compared) == {*BLOCK_LAYERS, "blocks.0", "blocks.1", "blocks.2", "<model>"}


def test_a_fault_in_one_turn_of_a_scan_is_pinned_under_a_filter():
    original = randomized(three_blocks())
    model = fx.import_torch_ckpt(original.state_dict(), STACK, like=nnx_scan(nnx.remat))
    model.blocks.fc1.kernel[1] = model.blocks.fc1.kernel[1].T
    a = fx.record_torch(original, torch.tensor(SEQUENCES), record_only="blocks.1")
    report = fx.compare_traces(a, fx.record_flax(model, SEQUENCES), STACK)
    assert report.first == "blocks.1.fc1"
    assert all(name.startswith("blocks.1") for name in report.compared)


def test_an_activation_does_not_meet_the_layer_that_took_its_place():
    original = nn.Sequential(linear(), nn.ReLU(inplace=True), linear(), nn.Dropout(), nn.Identity(), linear())
    model = nnx_module(
        lambda m, x: m.layers[2](m.layers[1](nnx.relu(m.layers[0](x)))), layers=nnx.List(dense() for _ in "abc")
    )
    report = compare(original, model, SEQUENCES, [fx.linear("2", to="1"), fx.linear("5", to="2")])
    assert report.ok
    assert (report.compared, report.unmatched) == (["0", "2", "5", "<model>"], ["1", "3", "4"])


@pytest.mark.parametrize("later_fault", [False, True])
def test_a_residual_that_is_added_elsewhere_is_no_divergence(later_fault):
    mlp = torch_module(lambda m, x: m.fc(x), fc=linear())
    original = torch_module(lambda m, x: m.b(m.a(x + m.mlp(x))), mlp=mlp, a=linear(), b=linear())
    mlp = nnx_module(lambda m, x: x + m.fc(x), fc=dense())
    model = nnx_module(lambda m, x: m.b(m.a(m.mlp(x)) * (1 + later_fault)), mlp=mlp, a=dense(), b=dense())
    report = compare(original, model, SEQUENCES)
    assert report.first == ("b" if later_fault else None)
    assert "mlp" in report.unmatched


@pytest.mark.parametrize("scale", [3, 4])
def test_a_scale_that_one_side_applies_inside_the_layer(scale):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 3 * super().forward(x)

    model = nnx.Sequential(dense(), nnx_module(lambda m, x: scale * x), dense())
    report = compare(nn.Sequential(Scaled(8, 8), nn.Dropout(), linear()), model, SEQUENCES)
    assert report.first == (None if scale == 3 else "0")


def test_a_layer_that_sees_other_rows_is_no_divergence():
    original = torch_module(lambda m, x: m.b(m.a(x.flip(1)).flip(1) + x)[:, -1], a=linear(), b=linear())
    report = compare(original, nnx_module(lambda m, x: m.b((m.a(x) + x)[:, -1]), a=dense(), b=dense()), SEQUENCES)
    assert (report.ok, report.compared) == (True, ["<model>"])


def test_a_linen_scan_counts_calls_on_constants_and_calls_left_out():
    class Body(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(8, name="fc")(x) + linen_module(lambda m, one: one, name="one")(np.ones(8)), None

    scanned = linen.scan(Body, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    model = linen_module(lambda m, x: scanned(name="blocks")(x, None)[0])
    trace = fx.record_flax(model.bind(model.init(jax.random.key(0), SEQUENCES)), SEQUENCES, record_only="**.one")
    assert list(trace) == ["blocks.one", "blocks.one#2", "blocks.one#3"]


def test_a_residual_that_is_forgotten_is_one():
    original = nn.Sequential(torch_module(lambda m, x: x + m.fc(x), fc=linear()), linear())
    report = compare(original, nnx.Sequential(nnx_module(lambda m, x: m.fc(x), fc=dense()), dense()), SEQUENCES)
    assert report.first == "0"
    assert "its own code" in report.hint


def test_repeated_calls_meet_in_order():
    original = torch_module(lambda m, x: m.fc(m.fc(x).tanh()), fc=linear())
    assert compare(original, nnx_module(lambda m, x: m.fc(nnx.tanh(m.fc(x))), fc=dense()), SEQUENCES).ok
    report = compare(original, nnx_module(lambda m, x: m.fc(m.fc(x)), fc=dense()), SEQUENCES)
    assert [(row.name, row.ok) for row in report.rows] == [("fc", True), ("fc#2", False), ("<model>", False)]
    assert report.first == "fc"


def test_unequal_numbers_of_calls_are_unmatched():
    original = torch_module(lambda m, x: torch.cat([m.fc(x), m.fc(-x)]), fc=linear())
    report = compare(original, nnx_module(lambda m, x: m.fc(jnp.concatenate([x, -x])), fc=dense()), SEQUENCES)
    assert (report.ok, report.unmatched) == (True, ["fc"])
    assert "2 calls against 1" in str(report)


def test_a_layer_under_vmap_meets_the_batch():
    model = nnx_module(lambda m, x: jax.vmap(m.fc)(x), fc=dense())
    report = compare(torch_module(lambda m, x: m.fc(x), fc=linear()), model, SEQUENCES)
    assert (report.ok, report.compared) == (True, ["fc", "<model>"])


def test_a_shared_module_goes_by_either_name():
    ours, theirs = linear(), dense()
    original = torch_module(lambda m, x: m.a(m.z(x)), z=ours, a=ours)
    report = compare(original, nnx_module(lambda m, x: m.a(m.z(x)), z=theirs, a=theirs), SEQUENCES)
    assert [(row.name, row.twin, row.ok) for row in report.rows[:2]] == [("z", "a", True), ("z#2", "a#2", True)]


@pytest.mark.parametrize("groups", [1, 2])
def test_split_and_concat_pair_their_parts(groups):
    fused = torch_module(lambda m, x: m.ab(x).sum(-1), ab=linear(12))
    apart = nnx_module(lambda m, x: m.a(x).sum(-1) + m.b(x).sum(-1), a=dense(8, 4), b=dense(8, 8))
    report = compare(fused, apart, SEQUENCES, [fx.split("ab", ["a", "b"], sizes=[4, 8], groups=groups)])
    assert [(row.name, row.twin, row.ok) for row in report.rows[:2]] == [("ab", "a", True), ("ab", "b", True)]

    apart = torch_module(lambda m, x: m.a(x).sum(-1) + m.b(x).sum(-1), a=linear(4), b=linear(8))
    fused = nnx_module(lambda m, x: m.ab(x).sum(-1), ab=dense(8, 12))
    report = compare(apart, fused, SEQUENCES, [fx.concat(["a", "b"], "ab", groups=groups)])
    assert [(row.name, row.twin, row.ok) for row in report.rows[:2]] == [("a", "ab", True), ("b", "ab", True)]


@pytest.mark.parametrize(("layout", "features"), [("(n h) d -> d n h", (2, 4)), ("(n h) d -> d (h n)", 8)])
def test_a_layout_that_splits_or_reorders_features(layout, features):
    original = torch_module(lambda m, x: m.q(x).sum(-1), q=linear())
    model = linen_module(lambda m, x: linen.DenseGeneral(features, name="q")(x).reshape(x.shape).sum(-1))
    report = compare(original, model, SEQUENCES, [fx.linear("q", layout=layout, h=4)])
    assert (report.ok, report.compared) == (True, ["q", "<model>"])


def test_steps_that_change_the_features_leave_the_layer_unmatched():
    steps = [fx.take(slice(0, 5))]
    rules = [fx.layer("head", {"weight": ("kernel", [*steps, fx.transpose()]), "bias": ("bias", steps)})]
    original = torch_module(lambda m, x: m.head(m.fc(x)), fc=linear(), head=linear())
    report = compare(original, nnx_module(lambda m, x: m.head(m.fc(x)), fc=dense(), head=dense(8, 5)), SEQUENCES, rules)
    assert (report.ok, report.compared) == (True, ["fc"])


def test_a_head_may_be_missing_only_if_the_rules_skip_it():
    original = torch_module(lambda m, x: m.head(m.fc(x)), fc=linear(), head=torch.nn.Linear(8, 3)).eval()
    like = nnx_module(lambda m, x: m.fc(x), fc=dense())
    model = fx.import_torch_ckpt(original.state_dict(), [fx.skip("head")], like=like)
    traces = fx.record_torch(original, torch.tensor(SEQUENCES)), fx.record_flax(model, SEQUENCES)
    assert fx.compare_traces(*traces, [fx.skip("head")]).ok
    report = fx.compare_traces(*traces)
    assert report.first == "<model>" and "fx.skip" in str(report)


def test_a_fresh_head_is_unmatched():
    original = torch_module(lambda m, x: m.head(m.fc(x)), fc=linear(), head=linear())
    model = nnx_module(lambda m, x: m.head(m.fc(x)), fc=dense(), head=dense())
    report = compare(original, model, SEQUENCES, [fx.fresh("head")])
    assert (report.ok, report.compared, report.unmatched) == (True, ["fc"], ["head", "<model>"])


def test_a_model_output_of_another_shape_fails():
    report = compare(
        torch_module(lambda m, x: m.fc(x).mean(1), fc=linear()), nnx_module(lambda m, x: m.fc(x), fc=dense()), SEQUENCES
    )
    assert report.first == "<model>"


def test_a_patch_embedding_meets_its_dense_layer():
    def embed(m, x):
        return m.proj(x.reshape(2, 4, 4, 4, 4, 3).swapaxes(2, 3).reshape(2, 16, 48))

    original = torch_module(lambda m, x: m.proj(x).flatten(2).mT, proj=nn.Conv2d(3, 16, 4, 4))
    model, x = nnx_module(embed, proj=dense(48, 16)), twins.channels_first(IMAGES)
    report = compare(original, model, IMAGES, [fx.patch_embed("proj")], torch_input=x)
    assert (report.ok, report.compared) == (True, ["proj", "<model>"])


def test_separate_projections_meet_flax_attention_without_a_rule():
    def attend(m, x):
        q, k, v = (f(x).unflatten(-1, (2, 4)).transpose(1, 2) for f in (m.q_proj, m.k_proj, m.v_proj))
        return m.o_proj(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)), None

    attention = torch_module(attend, **{f"{name}_proj": linear() for name in "qkvo"})
    model = linen_module(lambda m, x: linen.MultiHeadAttention(2, name="attn")(x))
    report = compare(torch_module(lambda m, x: m.attn(x)[0], attn=attention), model, SEQUENCES)
    assert (report.ok, report.unmatched) == (True, [])


def test_sequence_first_attention_meets_batch_first():
    x = normal(4, 4, WIDTH)
    original = torch_module(lambda m, x: m.attn(x, x, x)[0], attn=nn.MultiheadAttention(WIDTH, 2))
    model = linen_module(lambda m, x: linen.MultiHeadAttention(2, name="attn")(x))
    report = compare(original, model, x, torch_input=torch.tensor(x).transpose(0, 1))
    assert (report.ok, report.compared, report.unmatched) == (True, ["attn", "<model>"], [])


@pytest.mark.parametrize(
    ("rules", "model"),
    [
        ([], nnx_module(lambda m, x: m.rnn(x), rnn=nnx.RNN(nnx.LSTMCell(8, 8, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)))),
        ([fx.lstm("rnn", to="LSTMCell_0")], linen_module(lambda m, x: linen.RNN(linen.LSTMCell(8))(x))),
    ],
)
def test_an_lstm_meets_its_wrapper_or_its_cell(rules, model):
    original = torch_module(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, WIDTH, batch_first=True))
    report = compare(original, model, SEQUENCES, rules)
    assert (report.ok, report.compared) == (True, ["rnn", "<model>"])


def test_a_deep_bidirectional_gru_meets_its_last_layer():
    class Deep(linen.Module):
        def setup(self):
            self.rnn = [linen.Bidirectional(*(linen.RNN(linen.GRUCell(4)) for _ in "fb")) for _ in range(2)]

        def __call__(self, x):
            return self.rnn[1](self.rnn[0](x))

    original = torch_module(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(WIDTH, 4, 2, batch_first=True, bidirectional=True))
    report = compare(original, Deep(), SEQUENCES[:, :2], [fx.gru("rnn", to="rnn_{layer}.{direction}_rnn.cell")])
    assert [(row.name, row.twin, row.ok) for row in report.rows] == [
        ("rnn:0", "rnn_1", True),
        ("<model>", "<model>", True),
    ]


def test_cell_states_meet_whatever_their_order():
    original = torch_module(lambda m, x: m.cell(x)[0], cell=nn.LSTMCell(WIDTH, 4))
    model = nnx_module(lambda m, x: m.cell((jnp.zeros((5, 4)),) * 2, x)[1], cell=nnx.LSTMCell(8, 4, rngs=nnx.Rngs(0)))
    report = compare(original, model, SEQUENCES[0])
    assert [(row.name, row.ok) for row in report.rows] == [("cell:0", True), ("cell:1", True), ("<model>", True)]


def test_named_outputs_meet_by_name():
    original = torch_module(lambda m, x: {"a": m.fc(x), "b": x}, fc=linear())
    assert compare(original, nnx_module(lambda m, x: {"b": x, "a": m.fc(x)}, fc=dense()), SEQUENCES).ok
    assert compare(original, nnx_module(lambda m, x: {"a": x, "b": m.fc(x)}, fc=dense()), SEQUENCES).first == "<model>"


@pytest.fixture
def renamed():
    """The live module is `new.fc`, the file's `old.fc` and Flax's `enc.dense`."""
    layer, rules = randomized(linear()), [fx.linear("old.fc", to="enc.dense")]
    like = nnx_module(lambda m, x: m.enc(x), enc=nnx_module(lambda m, x: m.dense(x), dense=dense()))
    model = fx.import_torch_ckpt(layer.state_dict(prefix="old.fc."), rules, like=like)
    original = torch_module(lambda m, x: m.new.lin(x), new=nn.ModuleDict({"lin": layer})).eval()
    return fx.record_torch(original, torch.tensor(SEQUENCES)), fx.record_flax(model, SEQUENCES), rules


@pytest.mark.parametrize("names", [{"new.lin": "enc/dense"}, {"new.lin": "old.fc"}, {"{any}.lin": "old.fc"}])
def test_names_lead_to_flax_or_to_the_file(renamed, names):
    assert "new.lin" in fx.compare_traces(*renamed).unmatched
    assert fx.compare_traces(*renamed, names=names).compared == ["new.lin", "<model>"]


def test_a_name_that_is_not_in_the_trace_is_reported(renamed):
    with pytest.raises(fx.RuleError, match="names= has 'nwe'"):
        fx.compare_traces(*renamed, names={"nwe": "old"})


def test_wrappers_and_prefixes_are_seen_through():
    inner = randomized(torch_module(lambda m, x: m.b(m.a(x)), a=linear(), b=linear()))
    model = fx.import_torch_ckpt(inner.state_dict(), like=nnx_module(lambda m, x: m.b(m.a(x)), a=dense(), b=dense()))
    inner.a = checkpoint_wrapper(inner.a)
    a = fx.record_torch(torch_module(lambda m, x: m.module(x), module=inner).eval(), torch.tensor(SEQUENCES))
    report = fx.compare_traces(a, fx.record_flax(model, SEQUENCES))
    assert [row.twin for row in report.rows if row.ok] == ["a", "b", "<model>"]


@pytest.mark.slow
def test_the_traces_may_come_in_either_order_or_from_one_framework():
    a, b = twins.net_traces("same")
    assert fx.compare_traces(b, a).first == "stem"
    for trace in (a, b):
        report = fx.compare_traces(trace, trace)
        assert (report.ok, report.unmatched) == (True, [])


def test_arrays_added_by_hand_are_compared_too():
    a, b = twins.net_traces()
    a["image"], b["image"] = np.full((2, 2), 200, np.uint8), np.full((2, 2), 201, np.uint8)
    assert fx.compare_traces(a, b, [fx.rename("image", "elsewhere")]).first == "image"


def test_the_rows_of_a_vmap_pair_up_in_each_turn_of_a_scan():
    class Turn(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(8, name="fc")(x), None

    mapped = linen.vmap(Turn, variable_axes={"params": None}, split_rngs={"params": False})
    scanned = linen.scan(mapped, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
    model = twins.linen_module(lambda m, x: scanned(name="turns")(x, None)[0])
    turns = nn.Sequential(*(torch_module(lambda m, x: m.fc(x), fc=nn.Linear(8, 8)) for _ in range(3)))
    original = torch_module(lambda m, x: m.turns(x), turns=turns)
    rules = [fx.stack("turns.{i}", "turns")]
    report = compare(original, model, SEQUENCES, rules)
    assert report.ok
    assert {"turns.0.fc", "turns.1.fc", "turns.2.fc"} <= set(report.compared)
    assert (
        compare(original, model, SEQUENCES, [fx.linear("turns.1.fc", stored="in_out"), fx.linear("**"), *rules]).first
        == "turns.1.fc"
    )
