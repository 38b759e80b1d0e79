"""Every layer's output against PyTorch's, by explicit rule and by inference."""

import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.layer_cases import CASES, PAIRS
from tests.support import assert_same_trees, normal, randomized


@pytest.mark.parametrize(("name", "api"), PAIRS)
def test_a_layer_computes_what_pytorch_does(name, api):
    case = CASES[name]
    model = case.torch_model()
    like, run = case.flax_model(api)
    explicit = fx.plan_import(model.state_dict(), case.always + case.rules, like=like)
    assert all(row.inferred != bool(case.always + case.rules) for row in explicit.rows)
    for plan in (explicit, fx.plan_import(model.state_dict(), case.always, like=like)):
        np.testing.assert_allclose(run(plan.load()), case.expected(model), atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "einsum", "batch norm", "packed attention", "lstm cell"])
def test_explicit_rules_need_no_model(name):
    case = CASES[name]
    weights = case.torch_model().state_dict()
    with_model = fx.import_torch_ckpt(weights, like=case.flax_model("linen")[0])
    assert_same_trees(fx.import_torch_ckpt(weights, case.rules), with_model)


def test_a_square_transposed_convolution_needs_the_layers_transpose_kernel():
    case = CASES["transposed conv2d, False"]
    weights = case.torch_model().state_dict()
    with pytest.raises(fx.RuleError, match="transpose_kernel"):
        fx.import_torch_ckpt(weights, case.rules)
    stated = fx.import_torch_ckpt(weights, [fx.conv_transpose("layer", transpose_kernel=False)])
    assert_same_trees(stated, fx.import_torch_ckpt(weights, like=case.flax_model("linen")[0]))
    with pytest.raises(fx.RuleError, match="transpose_kernel=False"):
        fx.plan_import(weights, [fx.conv_transpose("layer", transpose_kernel=True)], like=case.flax_model("nnx")[0])


def test_patch_embed_is_the_convolution_on_flattened_patches():
    layer, x = randomized(nn.Conv2d(3, 12, 2, stride=2)), normal(1, 4, 4, 3)
    params = fx.import_torch_ckpt(layer.state_dict(), [fx.patch_embed("")])
    patches = x.reshape(1, 2, 2, 2, 2, 3).transpose(0, 1, 3, 2, 4, 5).reshape(1, 2, 2, 12)
    expected = layer(torch.from_numpy(x).movedim(-1, 1)).movedim(1, -1).detach()
    np.testing.assert_allclose(linen.Dense(12).apply(params, patches), expected, atol=1e-5)


def test_the_nnx_gru_cell_is_refused_unless_its_missing_bias_is_zero():
    cell, x = randomized(nn.GRUCell(4, 4)), normal(2, 4)

    def like():
        return nnx.GRUCell(4, 4, rngs=nnx.Rngs(0))

    with pytest.raises(fx.RuleError, match="GRUCell has no b_hn"):
        fx.plan_import(cell.state_dict(), like=like)
    cell.bias_hh.data[8:] = 0
    expected = cell(torch.from_numpy(x), torch.from_numpy(-x)).detach()
    np.testing.assert_allclose(fx.import_torch_ckpt(cell.state_dict(), like=like)(-x, x)[1], expected, atol=1e-5)


def test_cells_whose_order_is_unclear_are_refused():
    class Model(nnx.Module):
        def __init__(self):
            self.second, self.first = (nnx.LSTMCell(4, 4, rngs=nnx.Rngs(0)) for _ in range(2))

    with pytest.raises(fx.RuleError, match="do not pair up"):
        fx.plan_import(nn.LSTM(4, 4, 2).state_dict(), like=Model)


def test_cells_made_inline_find_their_direction_whatever_their_numbers():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            backward, forward = linen.RNN(linen.GRUCell(4)), linen.RNN(linen.GRUCell(4))
            return linen.Bidirectional(forward, backward)(x)

    layer, x = randomized(nn.GRU(4, 4, batch_first=True, bidirectional=True)), normal(2, 3, 4)
    params = fx.import_torch_ckpt(layer.state_dict(), like=fx.blueprint(Model(), x))
    np.testing.assert_allclose(Model().apply(params, x), layer(torch.from_numpy(x))[0].detach(), atol=1e-5)


class LinenNet(linen.Module):
    channels_first: bool

    @linen.compact
    def __call__(self, x):
        x = linen.max_pool(linen.relu(linen.Conv(3, (3, 3), name="conv")(x)), (2, 2), (2, 2))
        x = x.transpose(0, 3, 1, 2) if self.channels_first else x
        return linen.Dense(5, name="fc")(linen.relu(x.reshape(len(x), -1)))


class NnxNet(nnx.Module):
    def __init__(self):
        self.conv, self.fc = nnx.Conv(2, 3, (3, 3), rngs=nnx.Rngs(0)), nnx.Linear(18, 5, rngs=nnx.Rngs(0))


def test_a_flatten_is_inferred_only_where_the_model_keeps_pytorchs_order():
    net = randomized(nn.ModuleDict({"conv": nn.Conv2d(2, 3, 3, padding=1), "fc": nn.Linear(18, 5)}))
    x = normal(2, 4, 6, 2)
    features = nn.functional.max_pool2d(net.conv(torch.from_numpy(x).movedim(-1, 1)).relu(), 2)
    expected = net.fc(features.flatten(1)).detach()
    with pytest.raises(fx.RuleError, match=r"layout='o \(c h w\) -> \(h w c\) o', c=3, h=2, w=3"):
        fx.plan_import(net.state_dict(), like=fx.blueprint(LinenNet(False), x))
    layout = fx.linear("fc", layout="o (c h w) -> (h w c) o", c=3, h=2, w=3)
    for model, rules in [(LinenNet(True), []), (LinenNet(False), [layout])]:
        params = fx.import_torch_ckpt(net.state_dict(), rules, like=fx.blueprint(model, x))
        np.testing.assert_allclose(model.apply(params, x), expected, atol=1e-5)
    with pytest.raises(fx.RuleError, match="flattened feature map"):
        fx.plan_import(net.state_dict(), like=NnxNet)
    assert len(fx.plan_import(net.state_dict(), [layout], like=NnxNet).rows) == 4


@pytest.mark.parametrize("name", ["lstm cell", "weight norm"])
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_arithmetic_on_a_half_precision_file_is_rounded_once(name, dtype):
    model, rules = CASES[name].torch_model().bfloat16(), CASES[name].rules
    found = fx.import_torch_ckpt(model.state_dict(), rules, dtype=dtype)
    assert_same_trees(found, fx.import_torch_ckpt(model.float().state_dict(), rules, dtype=dtype or "bfloat16"))


@pytest.mark.parametrize("equation", ["bi,oi->bo", "bi,io->bo"])
@pytest.mark.parametrize("stored", ["out_in", "in_out"])
def test_a_linear_rule_follows_an_einsums_equation(equation, stored):
    weight, x = normal(4, 4), normal(2, 4, seed=1)
    like = nnx.Einsum(equation, (4, 4), rngs=nnx.Rngs(0))
    source = {"weight": weight if stored == "out_in" else weight.T}
    model = fx.import_torch_ckpt(source, [fx.linear("", stored=stored)], like=like)
    np.testing.assert_allclose(model(x), x @ weight.T, atol=1e-6)


def test_a_general_layer_over_a_feature_map_is_a_flatten_too():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.DenseGeneral(5, axis=(1, 2, 3), name="fc")(linen.Conv(4, (1, 1), name="conv")(x))

    original = randomized(nn.ModuleDict({"conv": nn.Conv2d(3, 4, 1), "fc": nn.Linear(24, 5)}))
    x, rngs = normal(2, 2, 3, 3), nnx.Rngs(0)
    with pytest.raises(fx.RuleError, match=r"layout='o \(c h w\) -> h w c o', c=4, h=2, w=3"):
        fx.plan_import(original.state_dict(), like=fx.blueprint(Net(), x))
    rules = [fx.linear("fc", layout="o (c h w) -> h w c o", c=4, h=2, w=3)]
    found = Net().apply(fx.import_torch_ckpt(original.state_dict(), rules, like=fx.blueprint(Net(), x)), x)
    np.testing.assert_allclose(
        found, original.fc(original.conv(torch.tensor(x).movedim(-1, 1)).flatten(1)).detach(), atol=1e-5
    )
    general = nnx.LinearGeneral((2, 3, 4), 5, axis=(1, 2, 3), rngs=rngs)
    with pytest.raises(fx.RuleError, match="h w c o"):
        fx.plan_import(original.state_dict(), like=nnx.Dict(conv=nnx.Conv(3, 4, (1, 1), rngs=rngs), fc=general))


def test_a_fused_projection_of_another_name_than_in_proj_is_not_inferred():
    source = {"qkv.weight": normal(12, 4), "out_proj.weight": normal(4, 4)}
    like = nnx.MultiHeadAttention(2, 4, use_bias=False, decode=False, rngs=nnx.Rngs(0))
    with pytest.raises(fx.RuleError) as caught:
        fx.plan_import(source, like=like)
    assert "qkv.weight" in [problem.source for problem in caught.value.problems if problem.kind == "unused"]
    model = fx.import_torch_ckpt(source, [fx.attention("", qkv="qkv")], like=like)
    np.testing.assert_array_equal(model.key.kernel[...].reshape(4, 4), source["qkv.weight"][4:8].T)


@pytest.mark.parametrize(
    ("layers", "bidirectional", "paths"),
    [
        (2, False, ["rnn_0", "rnn_1"]),
        (1, True, ["rnn/backward", "rnn/forward"]),
        (2, True, ["rnn_0/backward", "rnn_0/forward", "rnn_1/backward", "rnn_1/forward"]),
    ],
)
def test_cells_without_a_model_go_to_their_layer_and_direction(layers, bidirectional, paths):
    plan = fx.plan_import(nn.GRU(2, 2, layers, bidirectional=bidirectional).state_dict(prefix="rnn."), [fx.gru("rnn")])
    assert sorted({"/".join(row.target.split("/")[1:-2]) for row in plan.rows}) == paths


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_kernels_of_a_file_that_mlx_wrote_are_channels_last(is_transposed, tmp_path):
    from safetensors.torch import save_file

    original, x = (
        randomized((nn.ConvTranspose2d if is_transposed else nn.Conv2d)(3, 3, 3, bias=False)),
        normal(1, 4, 4, 3),
    )
    stored = original.weight.detach().permute((1, 2, 3, 0) if is_transposed else (0, 2, 3, 1))
    save_file({"weight": stored.contiguous()}, tmp_path / "m.safetensors", {"format": "mlx"})
    like = (nnx.ConvTranspose if is_transposed else nnx.Conv)(
        3, 3, (3, 3), padding="VALID", use_bias=False, rngs=nnx.Rngs(0)
    )
    expected = original(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach()
    by_hand = fx.edit("", {"weight": [fx.transpose((3, 0, 1, 2) if is_transposed else (0, 3, 1, 2))]})
    for rules in ([], [by_hand]):
        np.testing.assert_allclose(
            fx.import_torch_ckpt(tmp_path / "m.safetensors", rules, like=like)(x), expected, atol=1e-5
        )
