"""Weights whose axes have equal lengths are checked against the axes that the model sums over and steps through."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from fluximport.targets import target_of
from tests.support import normal, randomized
from tests.targets.pasting import refusal

X = normal(4, 4)
EXPERTS = randomized(nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(4))}))
SOURCE = EXPERTS.state_dict()
STACK = fx.stack("experts.{i}", "experts")


def by_row(x):
    return torch.stack([expert(row) for expert, row in zip(EXPERTS.experts, x, strict=True)])


def in_turn(x):
    return nn.Sequential(*EXPERTS.experts)(x)


def weighted(x):
    return sum((number + 1) * expert(x) for number, expert in enumerate(EXPERTS.experts))


# Each takes the weights as [expert, in, out].
USES = {
    "batch": (lambda w, x: jnp.einsum("ei,eio->eo", x, w), by_row),
    "vmap": (lambda w, x: jax.vmap(jnp.dot)(x, w), by_row),
    "gather": (lambda w, x: jnp.einsum("ti,tio->to", x, w[jnp.arange(4)]), by_row),
    "ragged": (lambda w, x: jax.lax.ragged_dot(x, w, jnp.ones(4, int)), by_row),
    "scan": (lambda w, x: jax.lax.scan(jax.checkpoint(lambda x, w: (x @ w, None)), x, w)[0], in_turn),
    "index": (lambda w, x: x @ w[0] @ w[1] @ w[2] @ w[3], in_turn),
    "loop": (lambda w, x: jax.lax.fori_loop(0, 4, lambda i, x: x @ w[i], x), in_turn),
    "dense": (lambda w, x: jnp.einsum("teo,e->to", jnp.einsum("ti,eio->teo", x, w), jnp.arange(1.0, 5)), weighted),
}


def linen_model(use, order=(0, 1, 2)):
    class Experts(linen.Module):
        @linen.compact
        def __call__(self, x):
            return use(self.param("weight", linen.initializers.zeros, (4, 4, 4)).transpose(order), x)

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return Experts(name="experts")(x)

    return Net()


def check(model, rules, truth):
    variables = fx.import_torch_ckpt(SOURCE, rules, like=fx.blueprint(model, X))
    np.testing.assert_allclose(model.apply(variables, X), truth(torch.tensor(X)).detach(), atol=1e-5)


@pytest.mark.parametrize("name", USES)
def test_square_experts_are_not_copied_the_wrong_way_round(name):
    use, truth = USES[name]
    model = linen_model(use)
    (rule,) = refusal(SOURCE, [STACK], like=fx.blueprint(model, X), match=r"fx.linear\('experts.{i}'")
    check(model, [rule, STACK], truth)
    check(linen_model(use, (0, 2, 1)), [STACK], truth)


@pytest.mark.parametrize("name", USES)
def test_a_stack_goes_on_the_axis_that_the_model_steps_through(name):
    use, truth = USES[name]
    model, linear = linen_model(use, (1, 0, 2)), fx.linear("experts.{i}", leaf="weight")
    check(model, [linear, *refusal(SOURCE, [linear, STACK], like=fx.blueprint(model, X), match="axis=1")], truth)


def test_a_scanned_stock_layer_is_checked_too():
    class Block(linen.Dense):
        def __call__(self, x, _):
            return super().__call__(x), None

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            scanned = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
            return scanned(4, use_bias=False, name="experts")(x, None)[0]

    wrong = [fx.stack("experts.{i}", "experts", axis=1)]
    check(Net(), refusal(SOURCE, wrong, like=fx.blueprint(Net(), X), match="axis=0"), in_turn)


def test_a_lone_square_weight_is_refused_in_linen_as_in_a_pytree():
    class Graph(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x @ self.param("weight", linen.initializers.zeros, (4, 4))

    source, like = {"weight": normal(4, 4, seed=1)}, fx.blueprint(Graph(), X)
    kept = fx.import_torch_ckpt(source, refusal(source, like=like, key="otherwise"), like=like)
    np.testing.assert_array_equal(kept["params"]["weight"], source["weight"])
    like = fx.blueprint({"weight": X}, X, call=lambda p, x: x @ p["weight"])
    np.testing.assert_array_equal(
        fx.import_torch_ckpt(source, refusal(source, like=like), like=like)["weight"], source["weight"].T
    )


def test_a_linear_rule_into_a_leaf_that_is_used_outputs_first_is_refused():
    source, rules = {"weight": normal(4, 4, seed=1)}, [fx.linear("", leaf="w")]
    like = fx.blueprint({"w": X}, X[0], call=lambda p, x: p["w"] @ x)
    params = fx.import_torch_ckpt(source, rules + refusal(source, rules, like=like), like=like)
    np.testing.assert_array_equal(params["w"], source["weight"])


def test_a_square_table_that_is_also_the_head_is_left_alone():
    like = fx.blueprint({"weight": X}, np.arange(3), call=lambda p, tokens: p["weight"][tokens] @ p["weight"])
    np.testing.assert_array_equal(fx.import_torch_ckpt({"weight": -X}, like=like)["weight"], -X)


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 4, 1), (4, 4, 4), (4, 4, 2), (4, 6, 1), (4, 8, 4)])
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_a_transposed_convolution_fills_a_convolution_with_input_dilation(inputs, outputs, groups, api, tmp_path):
    original, x = randomized(nn.ConvTranspose2d(inputs, outputs, 3, 2, groups=groups)), normal(1, 3, 3, inputs)
    options = {"padding": 2, "input_dilation": 2, "feature_group_count": groups}
    module = linen.Conv(outputs, (3, 3), **options)
    like = fx.blueprint(module, x) if api == "linen" else nnx.Conv(inputs, outputs, (3, 3), **options, rngs=nnx.Rngs(0))
    source, rules = original.state_dict(), [fx.conv_transpose("")]
    if inputs == outputs:
        assert repr(refusal(source, like=like, match="transposed convolution")) == repr(rules)
        assert not fx.plan_import(source, [fx.edit("", {"weight": []})], like=like).problems
        assert refusal(source, [fx.conv("")], like=like, match="transposed convolution")
    result = fx.import_torch_ckpt(source, rules, like=like)
    expected = original(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach()
    np.testing.assert_allclose(module.apply(result, x) if api == "linen" else result(x), expected, atol=1e-5)
    fx.export_torch_ckpt(result, tmp_path / "m.pt", rules, template=source, like=like)
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), source, rtol=0, atol=0)


@pytest.mark.parametrize(("spec", "groups"), [("OIHW", 1), ("OIHW", 4), ("IOHW", 1)])
def test_a_dilated_convolution_of_ones_own_is_refused_unless_it_flips(spec, groups):
    def forward(p, x, flip=False):
        weight, numbers = jnp.flip(p["weight"], (2, 3)) if flip else p["weight"], ("NCHW", spec, "NCHW")
        return jax.lax.conv_general_dilated(x, weight, (1, 1), [(2, 2)] * 2, (2, 2), None, numbers, groups)

    original, x = randomized(nn.ConvTranspose2d(4, 4, 3, 2, groups=groups, bias=False)), normal(1, 4, 3, 3)
    source, shapes = original.state_dict(), {"weight": normal(4, 4 // groups, 3, 3)}
    like = fx.blueprint(shapes, x, call=forward)
    params = fx.import_torch_ckpt(source, refusal(source, like=like), like=like)
    np.testing.assert_allclose(forward(params, x), original(torch.tensor(x)).detach(), atol=1e-5)
    assert not fx.plan_import(source, like=fx.blueprint(shapes, x, call=forward, flip=True)).problems


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("spec", ["HWIO", "WHOI", "OIWH"])
def test_a_kernel_of_equal_sizes_is_put_in_the_models_order(spec, stride):
    def forward(p, x):
        numbers = ("NCHW", spec, "NCHW")
        return jax.lax.conv_general_dilated(x, p["weight"], (1, 1), [(2, 2)] * 2, (stride,) * 2, None, numbers)

    layer = nn.Conv2d(3, 3, 3, padding=2, bias=False) if stride == 1 else nn.ConvTranspose2d(3, 3, 3, 2, bias=False)
    source, x = randomized(layer).state_dict(), normal(1, 3, 4, 4)
    like = fx.blueprint({"weight": normal(3, 3, 3, 3)}, x, call=forward)
    params = fx.import_torch_ckpt(source, refusal(source, like=like), like=like)
    np.testing.assert_allclose(forward(params, x), layer(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize("is_decoder", [False, True])
def test_one_rule_settles_a_square_weight_that_is_turned_and_meets_a_map(is_decoder):
    def convolve(p, x):
        return jax.lax.conv_general_dilated(
            x, p["conv"]["weight"], (1, 1), "VALID", None, None, ("NHWC", "OIHW", "NHWC")
        )

    def forward(p, x):
        if is_decoder:
            return convolve(p, (x @ p["fc"]["weight"] + p["fc"]["bias"]).reshape(1, 2, 3, 4)).transpose(0, 3, 1, 2)
        return convolve(p, x).reshape(1, -1) @ p["fc"]["weight"] + p["fc"]["bias"]

    net = randomized(nn.ModuleDict({"conv": nn.Conv2d(4, 4, 1, bias=False), "fc": nn.Linear(24, 24)}))
    x = normal(1, 24) if is_decoder else normal(1, 2, 3, 4)
    if is_decoder:
        expected = net.conv(net.fc(torch.tensor(x)).view(1, 4, 2, 3))
    else:
        expected = net.fc(net.conv(torch.tensor(x).movedim(-1, 1)).flatten(1))
    shapes = {"conv": {"weight": normal(4, 4, 1, 1)}, "fc": {"weight": normal(24, 24), "bias": normal(24)}}
    like = fx.blueprint(shapes, x, call=forward)
    params = fx.import_torch_ckpt(net.state_dict(), refusal(net.state_dict(), like=like), like=like)
    np.testing.assert_allclose(forward(params, x), expected.detach(), atol=1e-5)


def test_fused_square_experts_that_are_used_inputs_first_are_refused():
    source, rules = {"moe.fused": normal(3, 8, 4)}, [fx.split("moe.fused", ["moe.gate", "moe.up"], axis=1)]
    leaves = {"moe": {"gate": normal(3, 4, 4), "up": normal(3, 4, 4)}}
    like = fx.blueprint(leaves, X, call=lambda p, x: (x @ p["moe"]["gate"]) * (x @ p["moe"]["up"]))
    params = fx.import_torch_ckpt(source, rules + refusal(source, rules, like=like), like=like)
    np.testing.assert_array_equal(params["moe"]["up"], source["moe.fused"][:, 4:].transpose(0, 2, 1))


def test_square_experts_are_stored_as_their_oblong_neighbours_are():
    source = {"moe.up": normal(3, 4, 8), "moe.down": normal(3, 4, 4)}
    leaves = {"moe": {"up": normal(3, 4, 8), "down": normal(3, 4, 4)}}
    like = fx.blueprint(leaves, X, call=lambda p, x: (x @ p["moe"]["up"])[..., :4] @ p["moe"]["down"])
    np.testing.assert_array_equal(fx.import_torch_ckpt(source, like=like)["moe"]["down"], source["moe.down"])
    source["moe.up"] = normal(3, 8, 4)
    refusal(source, [fx.edit("moe", {"up": [fx.transpose(0, 2, 1)]})], like=like, match="square matrices in down")


@pytest.mark.parametrize(
    "rules",
    [
        [fx.edit("c_attn", {"weight": [fx.transpose()]})],
        [fx.layer("c_attn", {"weight": "kernel", "bias": "bias"})],
        [fx.linear("c_attn", stored="in_out")],
        [fx.linear("c_attn", stored="in_out"), fx.linear("*")],
    ],
    ids=repr,
)
def test_a_square_conv1d_is_refused_however_its_oblong_neighbour_was_turned(rules):
    from transformers.pytorch_utils import Conv1D

    original = randomized(nn.ModuleDict({"c_attn": Conv1D(12, 4), "c_proj": Conv1D(4, 4)}))
    like = nnx.Dict(c_attn=nnx.Linear(4, 12, rngs=nnx.Rngs(0)), c_proj=nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    fixes = refusal(original.state_dict(), rules, like=like, match="c_proj.weight is square")
    model = fx.import_torch_ckpt(original.state_dict(), rules + fixes, like=like)
    np.testing.assert_allclose(model.c_proj(X), original.c_proj(torch.tensor(X)).detach(), atol=1e-5)


def test_a_square_weight_that_is_copied_into_a_kernel_is_refused():
    source, like = {"weight": normal(4, 4, seed=1)}, nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    rules = [fx.layer("", {"weight": "kernel"})]
    model = fx.import_torch_ckpt(source, rules + refusal(source, rules, like=like), like=like)
    np.testing.assert_allclose(model(X), X @ source["weight"].T, atol=1e-5)


def test_a_square_weight_of_ones_own_needs_an_example_unless_an_oblong_one_shows_the_order():
    square = {"a": nnx.Dict(weight=nnx.Param(jnp.zeros((4, 4))))}
    refusal({"a.weight": X}, like=nnx.Dict(square), match=r"fx\.blueprint", key="otherwise")
    both = nnx.Dict(square | {"b": nnx.Dict(weight=nnx.Param(jnp.zeros((2, 4))))})
    np.testing.assert_array_equal(fx.import_torch_ckpt({"a.weight": X, "b.weight": X[:2]}, like=both).a.weight[...], X)


NESTED = {f"layers.{i}.experts.{e}.w": normal(4, seed=2 * i + e) for i in range(2) for e in range(2)}
EXPERTS_FIRST = [fx.stack("layers.{i}.experts.{e}", "layers.{i}.experts"), fx.stack("layers.{i}", "layers")]
LAYERS_FIRST = [fx.stack("layers.{i}", "layers"), fx.stack("layers.experts.{e}", "layers.experts")]


@pytest.mark.parametrize("layer_axis", [0, 1])
@pytest.mark.parametrize(("rules", "made_axis"), [(EXPERTS_FIRST, 0), (LAYERS_FIRST, 1)], ids=["experts", "layers"])
def test_nested_stacks_of_one_length_have_their_layers_where_the_model_scans(rules, made_axis, layer_axis):
    def forward(p, x):
        by_layer = jnp.moveaxis(p["layers"]["experts"]["w"], layer_axis, 0)
        return jax.lax.scan(lambda x, w: (jnp.tanh((x * w).sum(0)), None), x, by_layer)[0]

    like = fx.blueprint({"layers": {"experts": {"w": jnp.zeros((2, 2, 4))}}}, X[0], call=forward)
    if made_axis != layer_axis:
        rules = [rules[0], *refusal(NESTED, rules, like=like, match="stacks of the same length")]
    stacked = fx.import_torch_ckpt(NESTED, rules, like=like)["layers"]["experts"]["w"]
    np.testing.assert_array_equal(np.moveaxis(stacked, layer_axis, 0)[0, 1], NESTED["layers.0.experts.1.w"])


def test_without_a_model_nested_stacks_of_one_length_follow_the_files_names():
    assert fx.plan_import(NESTED, [fx.param("**"), *EXPERTS_FIRST]).rows
    rules = [fx.param("**"), *LAYERS_FIRST]
    confirmed = rules + refusal(NESTED, rules, like=None, key="otherwise")
    stacked = fx.import_torch_ckpt(NESTED, confirmed)["params"]["layers"]["experts"]["w"]
    np.testing.assert_array_equal(stacked[0, 1], NESTED["layers.1.experts.0.w"])


def test_the_flow_of_a_huge_model_is_read_from_shapes_alone():
    def forward(p, x):
        return jax.lax.scan(lambda x, w: (jnp.einsum("tnh,nhd->td", x.reshape(-1, 64, 512), w), None), x, p["w"])[0]

    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(80, 64, 512, 32768), (8192, 32768)]]
    (use,) = target_of(fx.blueprint({"w": shapes[0]}, shapes[1], call=forward)).model.flow.uses.values()
    assert (use.loops, sorted(use.products[0].inputs), use.products[0].outputs) == ({0}, [1, 2], (3,))


def test_an_edit_runs_before_inference_and_backwards_on_export(tmp_path):
    source = randomized(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))).state_dict()
    rules = [fx.edit("*", {"bias": [fx.flip()], "absent": []})]
    like = nnx.Sequential(nnx.LayerNorm(4, rngs=nnx.Rngs(0)), nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    model = fx.import_torch_ckpt(source, rules, like=like)
    np.testing.assert_array_equal(model.layers[1].bias[...], source["1.bias"].flip(0))
    fx.export_torch_ckpt(model, tmp_path / "m.pt", rules, template={k: v * 0 for k, v in source.items()})
    torch.testing.assert_close(torch.load(tmp_path / "m.pt"), source, rtol=0, atol=0)
    with pytest.raises(fx.RuleError, match=r"0\.bias.*it has 4 elements"):
        fx.plan_import(source, [fx.edit("0", {"bias": [fx.reshape(3)]})], like=like)
    with pytest.raises(fx.RuleError, match="steps for each tensor"):
        fx.edit("0.bias", [fx.flip()])
