"""What a `RuleError` says, and that following its advice works."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import fluximport as fx
from tests.support import normal, shapes


def linear(inputs, outputs):
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=nnx.Rngs(0))


def blocks():
    return nnx.Dict(blocks=nnx.List([nnx.Dict(fc=linear(2, 3), proj=linear(3, 3)) for _ in range(12)]))


def weights(prefix="blocks", fc="fc", shape=(3, 2)):
    return {f"{prefix}.{i}.{n}.weight": normal(*s) for i in range(12) for n, s in ((fc, shape), ("proj", (3, 3)))}


def message(source, rules=(), **options):
    with pytest.raises(fx.RuleError) as caught:
        fx.plan_import(source, rules, **options)
    return str(caught.value)


def advised_rule(text, name):
    return eval(re.search(rf"fx\.{name}\(.*\)(?= first| makes|\.)", text)[0])


def test_one_error_lists_every_problem_folded_across_blocks():
    text = message(weights(shape=(5, 7)) | {"extra": normal(4)}, [fx.skip("blocks.3.proj")], like=blocks)
    assert "blocks.0.fc.weight [5, 7] becomes [7, 5], but blocks/0/fc/kernel is [2, 3]" in text
    assert "12 alike: blocks.{0..11}.fc.weight" in text
    assert "extra [4]" in text
    assert "blocks/3/proj/kernel [3, 3]" in text
    assert len(text.splitlines()) < 12


def test_a_typo_gets_the_nearest_name():
    assert "Did you mean blocks/0/fc/kernel" in message(weights(fc="fcc"), like=blocks)
    text = message(weights(), [fx.linear("blocks.{i}.fc"), fx.linear("blocks.{i}.porj")])
    assert "linear('blocks.{i}.porj'). The nearest name is blocks.{i}.proj" in text


@pytest.mark.parametrize("rules", [[], [fx.linear("blocks.{i}.*")]])
def test_a_prefix_that_would_make_everything_match_is_named(rules):
    text = message(weights("backbone.blocks"), rules, like=blocks)
    assert "strip_prefix='backbone.' makes everything match" in text


@pytest.mark.parametrize(("prefix", "like"), [("encoder.layer", blocks), ("blocks", lambda: nnx.Dict(body=blocks()))])
def test_the_advised_rename_works(prefix, like):
    rule = advised_rule(message(weights(prefix), like=like), "rename")
    assert len(fx.plan_import(weights(prefix), [rule], like=like).rows) == 24


def test_a_scan_over_another_axis_is_named():
    blocks = {f"blocks.{i}.weight": np.ones((4, 4), np.float32) for i in range(3)}
    like = {"blocks": {"kernel": np.zeros((4, 3, 4), np.float32)}}
    assert "pass axis=1 to fx.stack" in message(blocks, [fx.linear("**"), fx.stack("blocks.{i}", "blocks")], like=like)


def test_the_advised_stack_works():
    like = shapes(blocks__fc__kernel=(12, 2, 3), blocks__proj__kernel=(12, 3, 3))
    rule = advised_rule(message(weights(), [fx.linear("**")], like=like), "stack")
    assert len(fx.plan_import(weights(), [fx.linear("**"), rule], like=like).rows) == 2


def test_a_file_that_mixes_layouts_never_has_a_square_layer_guessed():
    source = weights(shape=(2, 3))
    rule = advised_rule(message(source, like=blocks), "linear")
    assert repr(rule) == "linear('blocks.{i}.fc', stored='in_out')"
    assert "blocks.0.proj.weight is square" in message(source, [rule], like=blocks)
    assert len(fx.plan_import(source, [rule, fx.linear("**.proj")], like=blocks).rows) == 24


@pytest.mark.parametrize(("rows", "step"), [(5, "take"), (2, "pad")])
def test_the_advised_take_or_pad_works(rows, step):
    source = weights(shape=(rows, 2))
    text = message(source, like=blocks)
    assert f"fx.{step}(" in text
    kernel = fx.import_torch_ckpt(source, [advised_rule(text, "layer")], like=blocks).blocks[7].fc.kernel
    np.testing.assert_array_equal(kernel[...], np.pad(normal(rows, 2), ((0, 1), (0, 0)))[:3].T)


def test_two_sources_for_one_target_are_both_named():
    text = message({"a.weight": normal(2, 2), "b.weight": normal(2, 2)}, [fx.linear("*", to="fc")])
    assert "params/fc/kernel is the target of more than one source: a.weight, b.weight" in text
    assert "both a leaf and a subtree" in message({"a": normal(1), "a.b.c": normal(1)}, [fx.param("**")])


@pytest.mark.parametrize(
    ("rule", "shape"), [(fx.linear, (2, 2, 1, 1)), (fx.linear, (2,)), (fx.conv, (2, 2)), (fx.embedding, (2,))]
)
def test_a_wrong_rank_is_called_that(rule, shape):
    assert f"a.weight has rank {len(shape)}" in message({"a.weight": normal(*shape)}, [rule("a")])


def test_an_unused_alias_is_pointed_out():
    table = normal(3, 3)
    assert "fx.tie('head.weight', 'wte.weight')" in message(
        {"wte.weight": table, "head.weight": table}, [fx.embedding("wte")]
    )


def test_a_bias_that_the_model_lacks_is_not_dropped():
    text = message({"weight": normal(3, 2), "bias": normal(3)}, like=lambda: linear(2, 3))
    assert "bias [3]: it is bound for bias, which the model lacks" in text


def test_a_mistyped_fresh_drops_nothing():
    source = weights() | {"head.weight": normal(2, 2)}
    assert "head.weight [2, 2]" in message(source, [fx.fresh("head")], like=blocks)


def test_names_from_a_file_stay_text():
    name = "[bold]a{b}*\x1b[2J\n.weight"
    assert "\x1b" not in message({name: normal(2, 2)}, like=blocks)
    table = str(fx.plan_import({name: normal(2, 2)}, [fx.linear("**")]))
    assert r"[bold]a{b}*\x1b[2J\n.weight" in table


def test_renaming_a_weight_to_kernel_never_copies_it_unturned():
    text = message(weights(), [fx.rename("{path**}.proj.weight", "{path}.proj.kernel")], like=blocks)
    assert "blocks.0.proj.weight is renamed to 'kernel'" in text


@pytest.mark.parametrize("pattern", ["blocks.{i}.proj", "model.body.{i}.proj", "body.{i}.porj", "**.porj"])
def test_a_rule_that_inference_stood_in_for_is_refused(pattern):
    rules = [fx.rename("body", "blocks"), fx.layer(pattern, {"weight": "kernel"})]
    with pytest.raises(fx.RuleError, match=r"matched nothing, and body\..*proj was inferred"):
        fx.plan_import(weights("body"), rules, like=blocks)


def test_a_fresh_that_matches_nothing_is_refused_and_other_spare_rules_are_not():
    with pytest.raises(fx.RuleError, match="matched no leaf"):
        fx.plan_import(weights(), [fx.fresh("blokcs")], like=blocks)
    assert len(fx.plan_import(weights(), [fx.norm("**.norm"), fx.fresh("params/blocks/3")], like=blocks).rows) == 22


def test_an_import_of_nothing_is_an_error_however_lenient():
    text = message(weights("model.blocks"), like=blocks, unused="ignore", missing="keep")
    assert "none of its tensors reaches the model" in text


@pytest.mark.parametrize("rules", [[], [fx.linear("typo")]])
def test_an_import_of_nothing_without_a_model_says_what_to_pass(rules):
    state = {"fc.weight": np.arange(6, dtype=np.float32).reshape(2, 3)}
    with pytest.raises(fx.RuleError, match=r"like=.*fx\.param") as caught:
        fx.import_torch_ckpt(state, rules)
    assert "ignore" not in str(caught.value)
    with pytest.warns(UserWarning, match="the result is empty"):
        assert fx.import_torch_ckpt(state, rules, unused="ignore") == {"params": {}}
    advised = fx.import_torch_ckpt(state, [*rules, fx.param("**")])
    np.testing.assert_array_equal(advised["params"]["fc"]["weight"], state["fc.weight"])


def test_a_part_of_a_file_is_found_with_select():
    source = weights("model.encoder.blocks") | weights("model.decoder.layers", shape=(4, 4))
    assert "select='model.encoder' makes everything match" in message(source, like=blocks)


def test_an_unlike_name_is_not_offered_as_a_typo():
    assert "Did you mean" not in message(weights(fc="gate"), like=blocks)


@pytest.mark.parametrize(("rule", "layer"), [(fx.conv, nnx.ConvTranspose), (fx.conv_transpose, nnx.Conv)])
def test_a_convolution_rule_must_suit_the_layer(rule, layer):
    like = layer(4, 4, (3,), use_bias=False, rngs=nnx.Rngs(0))
    assert "the model's layer is a" in message({"weight": normal(4, 4, 3)}, [rule("")], like=like)


def test_the_scale_of_a_quantized_weight_is_dropped_only_by_name():
    source = {"fc.weight": np.ones((2, 2), np.int8), "fc.SCB": normal(2)}
    assert "fc.SCB is unused, and may hold the scale" in message(source, [fx.linear("fc")], unused="ignore")
    assert len(fx.plan_import(source, [fx.linear("fc"), fx.skip("fc.SCB")]).rows) == 1


def test_a_model_in_the_wrong_place_is_pointed_out():
    assert "a model goes in like=" in message(weights(), linear(2, 2))
    assert "Pass lambda" in message(weights(), like=nnx.Linear)
    assert "whole number of bytes" in message(weights(), max_host_bytes="1GB")
    with pytest.raises(TypeError, match="For strict=False"):
        fx.plan_import(weights(), strict=False)


def test_a_channels_first_example_is_not_advised_to_pad():
    like = fx.blueprint(linen.Conv(4, (3,)), np.zeros((1, 2, 50)))
    text = message({"weight": normal(4, 2, 3), "bias": normal(4)}, like=like)
    assert "channels last" in text
    assert "fx.pad" not in text


def bert_attention():
    layers = ("self.query", "self.key", "self.value", "output.dense")
    return {f"blocks.{i}.attn.{layer}.weight": normal(4, 4) for i in range(2) for layer in layers}


def attention_blocks():
    layers = (nnx.MultiHeadAttention(2, 4, use_bias=False, decode=False, rngs=nnx.Rngs(0)) for _ in range(2))
    return nnx.Dict(blocks=nnx.List([nnx.Dict(attn=layer) for layer in layers]))


@pytest.mark.parametrize(
    "rules", [[], [fx.attention("**.attn", qkv=["self.query", "self.keys", "self.value"], out="output.dense")]]
)
def test_the_advised_attention_rule_works(rules):
    rule = advised_rule(message(bert_attention(), rules, like=attention_blocks).splitlines()[3], "attention")
    model = fx.import_torch_ckpt(bert_attention(), [rule], like=attention_blocks)
    np.testing.assert_array_equal(model.blocks[1].attn.key.kernel[...].reshape(4, 4), normal(4, 4).T)


@pytest.mark.parametrize(
    ("options", "expected"), [({"heads": 4}, "has 2 heads"), ({"to": "elsewhere"}, "model has no attention layer")]
)
def test_attention_that_does_not_meet_the_models_says_how(options, expected):
    rule = fx.attention("**.attn", qkv=["self.query", "self.key", "self.value"], out="output.dense", **options)
    assert expected in message(bert_attention(), [rule], like=attention_blocks)


def test_leniency_that_leaves_most_of_the_model_untouched_is_refused():
    like = nnx.Dict(blocks=blocks().blocks, head=linear(3, 3))
    source = weights("layers") | {"head.weight": normal(3, 3)}
    with pytest.raises(fx.RuleError, match=r"(?s)rename\('layers', 'blocks'\).*most of the model would keep"):
        fx.plan_import(source, like=like, unused="ignore", missing="keep")


def test_a_bias_is_not_offered_a_scale():
    source = {f"model.final_layer_norm.{leaf}": normal(3) for leaf in ("weight", "bias")}
    assert "Did you mean" not in message(source, like=nnx.Dict(final_layer_norm=nnx.LayerNorm(3, rngs=nnx.Rngs(0))))


def test_a_rule_in_the_wrong_place_is_moved_and_a_fix_is_given_once():
    like = shapes(body__fc__kernel=(12, 2, 3), body__proj__kernel=(12, 3, 3))
    rules = [fx.linear("**"), fx.rename("layers", "body"), fx.stack("blocks.{i}", "layers")]
    assert "Moving fx.rename('layers', 'body') to the end makes" in message(weights(), rules, like=like)
    like = shapes(layers__fc__kernel=(11, 2, 3), layers__proj__kernel=(11, 3, 3))
    assert message(weights(), rules, like=like).count("12 blocks to stack") == 1


@pytest.mark.parametrize("is_channels_first", [False, True])
def test_a_flattened_map_beside_other_features_is_not_guessed(is_channels_first):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, image, extra):
            x = linen.Conv(4, (1, 1), name="conv")(image)
            x = x.transpose(0, 3, 1, 2) if is_channels_first else x
            return linen.Dense(3, name="fc")(jnp.concatenate([extra, x.reshape(1, -1)], 1))

    source = {
        "conv.weight": normal(4, 2, 1, 1),
        "conv.bias": normal(4),
        "fc.weight": normal(3, 86),
        "fc.bias": normal(3),
    }
    like = fx.blueprint(Net(), normal(1, 3, 3, 2), normal(1, 50))
    if is_channels_first:
        assert len(fx.plan_import(source, like=like).rows) == 4
    else:
        assert "part of this layer's input is a channels-last feature map [3, 3, 4]" in message(source, like=like)


def test_a_part_named_kernel_is_not_copied_unturned():
    rules = [fx.split("fused.weight", ["a.kernel", "b.kernel"])]
    like = nnx.Dict(a=linear(3, 3), b=linear(3, 3))
    assert "PyTorch's layout" in message({"fused.weight": normal(6, 3)}, rules, like=like)


@pytest.mark.parametrize(("in_model", "is_guess"), [("decoder", True), ("encoders", False)])
def test_a_rename_to_another_word_is_offered_as_a_guess(in_model, is_guess):
    def build():
        return nnx.Dict({in_model: nnx.Dict(fc=nnx.Linear(4, 3, use_bias=False, rngs=nnx.Rngs(0)))})

    with pytest.raises(fx.RuleError, match="makes everything match") as error:
        fx.import_torch_ckpt({"encoder.fc.weight": np.ones((3, 4), np.float32)}, like=build)
    assert ("shapes cannot show" in str(error.value)) == is_guess
