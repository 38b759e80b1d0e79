"""With no example input, what may be a flatten is refused, and ordinary models still import with no rule."""

import pytest
import torch
import transformers
from flax import nnx
from torch import nn
from transformers.models.auto import modeling_auto

import fluximport as fx
from tests.targets.pasting import refusal


def twin(layer):
    """NNX's layer for one of PyTorch's, if there is one."""
    rngs = nnx.Rngs(0)
    options = {"use_bias": getattr(layer, "bias", None) is not None, "rngs": rngs}
    if isinstance(layer, nn.Linear):
        return nnx.Linear(layer.in_features, layer.out_features, **options)
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        sizes = (layer.in_channels, layer.out_channels, layer.kernel_size)
        return nnx.Conv(*sizes, feature_group_count=layer.groups, **options)
    if isinstance(layer, nn.ConvTranspose2d):
        return nnx.ConvTranspose(layer.in_channels, layer.out_channels, layer.kernel_size, **options)
    if isinstance(layer, nn.LayerNorm | nn.GroupNorm):
        return nnx.LayerNorm(len(layer.weight), **options)
    if isinstance(layer, nn.BatchNorm2d):
        return nnx.BatchNorm(layer.num_features, rngs=rngs)
    if isinstance(layer, nn.Embedding):
        return nnx.Embed(*layer.weight.shape, rngs=rngs)
    return None


def mirrored(module):
    """An NNX model with the layers of a PyTorch one, and no forward pass."""
    if (layer := twin(module)) is not None:
        return layer
    own = {name: nnx.Param(tensor.numpy()) for name, tensor in module.state_dict().items() if "." not in name}
    return nnx.Dict(own | {name: mirrored(child) for name, child in module.named_children()})


def plan(original, rules=()):
    return fx.plan_import(original.state_dict(), rules, like=lambda: mirrored(original))


SMALL = {"hidden_size": 24, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
ORDINARY = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32, 64], "depths": [2, 2, 2], "num_labels": 48},
    "vit": SMALL | {"image_size": 8, "patch_size": 4, "num_labels": 12},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "num_labels": 64},
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_model_imports_with_no_rule_and_no_example(kind):
    config = transformers.AutoConfig.for_model(kind, **ORDINARY[kind])
    original = modeling_auto.AutoModelForImageClassification.from_config(config)
    assert not plan(original).problems


def conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3)


DOUBTED = {
    "LeNet": ([conv(1, 6), conv(6, 16), nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)], ["2"]),
    "a hidden layer as wide as the map": ([conv(3, 16), nn.Linear(256, 256), nn.Linear(256, 5)], ["1", "2"]),
    "an earlier convolution as wide as the map": ([conv(3, 64), conv(64, 16), nn.Linear(64, 5)], ["2"]),
    "a map beside other features": ([conv(3, 16), nn.Linear(259, 5)], ["1"]),
    "a map as wide as a transformer's MLP": (
        [conv(1, 8), nn.Linear(32, 8), nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)],
        ["1"],
    ),
    "a decoder": ([nn.Linear(8, 36), conv(4, 2)], ["0"]),
    "a decoder with a square layer": ([nn.Linear(5, 64), nn.Linear(64, 64), conv(4, 3)], ["0", "1"]),
    "an autoencoder": ([conv(3, 16), nn.Linear(256, 16), nn.Linear(16, 256), nn.ConvTranspose2d(16, 3, 2)], ["1"]),
    "a norm with no convolution": ([nn.BatchNorm2d(3), nn.Linear(48, 16), nn.Linear(16, 5)], ["1"]),
    "a pixel shuffle by five": ([conv(3, 8), conv(8, 75)], ["1"]),
    "an image that is unshuffled first": ([conv(12, 8), conv(8, 3)], ["0"]),
    "a pixel shuffle": ([conv(3, 8), conv(8, 32), conv(8, 3)], ["1"]),
}


@pytest.mark.parametrize("name", DOUBTED)
def test_what_may_be_a_flatten_asks_for_a_blueprint(name):
    layers, doubted = DOUBTED[name]
    original = nn.Sequential(*layers)
    with pytest.raises(fx.RuleError, match=r"like=fx\.blueprint") as caught:
        plan(original)
    assert {module for problem in caught.value.problems for module in problem.facts["modules"]} >= set(doubted)
    assert plan(original, [eval(problem.facts["otherwise"], {"fx": fx}) for problem in caught.value.problems]).rows


def test_rules_alone_are_held_to_the_same_policy():
    source = nn.Sequential(*DOUBTED["LeNet"][0]).state_dict()
    rules = [fx.conv("0"), fx.conv("1"), fx.linear("*")]
    stated = fx.plan_import(source, [fx.linear("2", layout="o (c s) -> (s c) o", c=16), *rules])
    for like in (None, stated.abstract):
        assert len(refusal(source, rules, like=like, match="flattened feature map", key="otherwise")) == 1


def test_a_concatenation_is_not_taken_for_an_unshuffled_image():
    assert not plan(nn.Sequential(conv(3, 16), conv(16, 32), conv(48, 16), conv(16, 2))).problems


@pytest.mark.parametrize(
    ("shape", "is_doubted"),
    [((1, 4, 4, 4), True), ((64, 5), True), ((5, 64), True), ((1, 16, 4), False), ((16, 4), False), ((9, 2), False)],
)
def test_a_bare_parameter_that_may_meet_a_map_asks_for_a_blueprint(shape, is_doubted):
    original = nn.Sequential(conv(3, 4))
    original.table = nn.Parameter(torch.zeros(shape))
    rules = []
    if is_doubted:
        rules = refusal(original.state_dict(), like=lambda: mirrored(original), match="blueprint", key="otherwise")
    assert not plan(original, rules).problems
