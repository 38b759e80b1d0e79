"""What a trace says about how PyTorch used its weights."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import fluximport as fx
from fluximport.parity.formulas import TENSOR, Formula
from fluximport.parity.trace import recording_of
from fluximport.parity.weight_uses import RecordedSplit
from tests.parity.twins import torch_module
from tests.support import normal, randomized

X = torch.tensor(normal(5, 6))


def parameter(*shape):
    return nn.Parameter(torch.ones(shape))


def uses_of(forward, **members):
    model = randomized(torch_module(forward, **members))
    return recording_of(fx.record_torch(model, X)).weight_uses, model


def last_part_first(m, x):
    first, second, third = m.fc(x).tanh().split([14, 6, 4], -1)
    return third.sum() + first.sum() + second.sum()


@pytest.mark.parametrize(
    ("forward", "split"),
    [
        (last_part_first, RecordedSplit(0, (14, 6, 4), 1, (2, 0, 1))),
        (lambda m, x: torch.stack(m.fc(x).view(5, 2, 3, 4).unbind(2)), RecordedSplit(0, (8, 8, 8), 2, (0, 1, 2))),
        (lambda m, x: (y := m.fc(x))[:, 1::2].sum() * y[:, ::2].sum(), (0, (12, 12), 12, (1, 0))),
        (lambda m, x: x[:, :2] @ m.fc.weight[:, 4:].T + x[:, 2:] @ m.fc.weight[:, :4].T, (1, (4, 2), 1, (1, 0))),
    ],
)
def test_a_split_is_read_from_the_views_of_a_product_or_of_its_weight(forward, split):
    assert uses_of(forward, fc=nn.Linear(6, 24))[0].splits["fc.weight"] == [split]


def test_a_sum_ends_where_its_value_is_read():
    def forward(m, x):
        hidden = m.a(x) + m.shift
        return hidden + m.b(hidden.tanh())

    uses, _ = uses_of(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 6), shift=parameter(6))
    sums = [[term.name for term in terms] for terms in uses.sums]
    assert sums == [["a.weight", "a.bias", "shift"], ["b.weight", "b.bias"]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_on_one_input_are_listed_as_their_results_are_used(mode):
    def forward(m, x):
        a, b, c = m.a(x), m.b(x.clone()), m.c(x.tanh())
        return b.tanh() * a * c

    with mode():
        uses, _ = uses_of(forward, **{name: nn.Linear(6, 3) for name in "abc"})
    assert uses.joins == [["b.weight", "a.weight"]]


FUNCTIONS = [
    lambda m: -torch.exp(m.a.float()),
    lambda m: 1 - nn.functional.logsigmoid(m.a).clamp(-0.8, -0.6) ** 2,
    lambda m: nn.functional.silu(m.a) / (m.b.abs() + 1e-5).rsqrt(),
    lambda m: m.b[:, None] * nn.functional.normalize(m.w, dim=1),
    lambda m: (m.w - m.w.mean(0)) / m.w.std(1, keepdim=True),
    lambda m: (m.w.T @ m.w).softmax(-1).cumsum(0).flip(1),
    lambda m: m.a.exp().mul_(m.b).view(2, 2).tanh().flatten(),
    lambda m: torch.cat([m.a, torch.zeros(4), m.b]),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_formula_and_its_text_give_what_pytorch_computed(function):
    uses, model = uses_of(lambda m, _: function(m), a=parameter(4), b=parameter(4), w=parameter(4, 3))
    formula, arrays = uses.formulas[-1], {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    expected = function(model).detach()
    np.testing.assert_allclose(formula.compute(arrays), expected, atol=1e-6)
    np.testing.assert_allclose(eval(formula.text({n: n for n in arrays}), {"np": np}, arrays), expected, atol=1e-6)


def test_a_fold_gives_what_the_layer_and_its_norm_give(tmp_path):
    layers = nn.Sequential(nn.ConvTranspose1d(5, 4, 2), nn.BatchNorm1d(4))
    model = randomized(torch_module(lambda m, x: m.layers(x[None]) * m.gain[:, None], layers=layers, gain=parameter(4)))
    trace = fx.record_torch(model, X)
    trace.save(tmp_path / "trace.safetensors")
    uses = recording_of(fx.Trace.load(tmp_path / "trace.safetensors")).weight_uses
    assert uses == recording_of(trace).weight_uses
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    weight, bias = (torch.tensor(formula.compute(arrays)) for formula in uses.folds["layers.0.weight"])
    np.testing.assert_allclose(nn.functional.conv_transpose1d(X[None], weight, bias), model(X).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "text",
    ['["system", ["tensor", "a"]]', '["exp", "print(1)"]', '["add", ["tensor", "a"], NaN]', '["exp", 1.0]', "[]"],
)
def test_a_formula_from_a_file_holds_only_known_operations_and_numbers(text):
    assert Formula.from_json(["exp", ["tensor", "a"]]) == Formula.of("exp", Formula.of(TENSOR, "a"))
    with pytest.raises((KeyError, TypeError, ValueError)):
        Formula.from_json(json.loads(text))
