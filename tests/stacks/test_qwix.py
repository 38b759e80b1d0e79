"""Adapters go between PEFT and qwix, whose layers multiply by an `alpha / rank` that no leaf holds."""

import copy

import jax
import numpy as np
import peft
import pytest
import torch
from flax import linen, nnx

import fluximport as fx
from tests.support import normal, randomized

qwix = pytest.importorskip("qwix", reason="needs pip install --no-deps qwix")
# The code of qwix calls what Flax has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")

X = normal(3, 4)
NAMES = {"a": "kernel_lora_a", "b": "kernel_lora_b"}


class TorchNet(torch.nn.Module):
    """Every layer is square, so that no shape tells a factor from its transpose."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.plain = (torch.nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.plain(x + self.second(self.first(x)).tanh())


class NnxNet(nnx.Module):
    def __init__(self):
        self.first, self.second, self.plain = (nnx.Linear(4, 4, rngs=nnx.Rngs(0)) for _ in range(3))

    def __call__(self, x):
        return self.plain(x + nnx.tanh(self.second(self.first(x))))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        first, second, plain = (linen.Dense(4, name=name) for name in ("first", "second", "plain"))
        return plain(x + linen.tanh(second(first(x))))


class EinsumNet(NnxNet):
    """The factors of an einsum keep the axes of its heads, as in tunix's attention."""

    def __init__(self):
        super().__init__()
        self.first = nnx.Einsum("td,dnh->tnh", (4, 2, 2), (2, 2), rngs=nnx.Rngs(0))
        self.second = nnx.Einsum("tnh,nhd->td", (2, 2, 4), (4,), rngs=nnx.Rngs(0))


def with_lora(net, **options):
    """The two adapted layers have the scales 3 and 0.25."""
    alphas = {"first": 6.0, "second": 0.5}
    rules = [qwix.LoraRule(module_path=path, rank=2, alpha=alpha, **options) for path, alpha in alphas.items()]
    if net is LinenNet:
        return qwix.apply_lora_to_model(net(), qwix.LoraProvider(rules))
    return qwix.apply_lora_to_model(net(), qwix.LoraProvider(rules), X, rngs=nnx.Rngs(0))


def output_of(module):
    return module(torch.tensor(X)).detach().numpy()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The base, the folder of an adapter at the scale 2.5, and PEFT's output with it."""
    base, folder = randomized(TorchNet()), tmp_path_factory.mktemp("adapter")
    config = peft.LoraConfig(r=2, lora_alpha=5, target_modules=["first", "second"], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    assert not np.allclose(output_of(model), output_of(base), atol=1e-2)
    return base, folder, output_of(model)


def assert_exports_give(wanted, params, rules, base, folder, like=None):
    options = {"template": base.state_dict(), "like": like}
    fx.export_adapter(params, folder / "adapter", rules, **options)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder / "adapter")
    np.testing.assert_allclose(output_of(adapted), wanted, atol=1e-5)

    fx.export_torch_ckpt(params, folder / "merged.pt", rules, **options)
    traced = jax.jit(lambda params: fx.export_state_dict(params, rules, **options))(params)
    for state in (torch.load(folder / "merged.pt"), {name: torch.tensor(np.array(traced[name])) for name in traced}):
        merged = TorchNet()
        merged.load_state_dict(state)
        np.testing.assert_allclose(output_of(merged), wanted, atol=1e-5)


@pytest.mark.parametrize("net", [NnxNet, LinenNet, EinsumNet])
def test_a_blueprint_shows_the_factors_and_their_scale_in_both_directions(net, tuned, tmp_path):
    base, adapter, wanted = tuned
    model = with_lora(net)
    like = fx.blueprint(model, X)
    params = fx.import_torch_ckpt(base.state_dict(), like=like, adapter=adapter)
    np.testing.assert_allclose(model.apply(params, X) if net is LinenNet else params(X), wanted, atol=1e-5)
    kernel = params["params"]["first"]["kernel"] if net is LinenNet else params.first.kernel[...]
    np.testing.assert_array_equal(kernel.reshape(4, 4), base.first.weight.detach().T)
    assert_exports_give(wanted, params, [], base, tmp_path, like)


def test_without_a_blueprint_the_scale_must_be_given(tuned, tmp_path):
    base, adapter, wanted = tuned
    model, weights = with_lora(NnxNet), base.state_dict()
    tree = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    for rules in ([], [fx.lora("first", **NAMES), fx.lora("second", **NAMES)]):
        with pytest.raises(fx.RuleError, match=r"fx\.blueprint.*scale=alpha / rank"):
            fx.import_torch_ckpt(weights, rules, like=model, adapter=adapter)
        for params in (model, tree):
            with pytest.raises(fx.RuleError, match=r"fx\.blueprint.*scale=alpha / rank"):
                fx.export_state_dict(params, [*rules, fx.linear("*")], template=weights)

    rules = [fx.lora("first", **NAMES, scale=3), fx.lora("second", **NAMES, scale=0.25)]
    model = fx.import_torch_ckpt(weights, rules, like=model, adapter=adapter)
    np.testing.assert_allclose(model(X), wanted, atol=1e-5)
    assert_exports_give(wanted, model, rules, base, tmp_path)


def test_a_scale_that_the_blueprint_contradicts_is_refused(tuned):
    base, adapter, _ = tuned
    like = fx.blueprint(with_lora(NnxNet), X)
    with pytest.raises(fx.RuleError, match="multiplies by 3"):
        fx.plan_import(base.state_dict(), [fx.lora("first", **NAMES, scale=6)], like=like, adapter=adapter)


def test_a_scanned_stack_has_its_factors_stacked():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + linen.tanh(linen.Dense(4, use_bias=False, name="fc")(x)), None

    class Stack(linen.Module):
        @linen.compact
        def __call__(self, x):
            blocks = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
            return blocks(name="blocks")(x, None)[0]

    provider = qwix.LoraProvider(module_path=".*fc", rank=2, alpha=6.0, lora_b_initializer=linen.initializers.normal(1))
    model = qwix.apply_lora_to_model(Stack(), provider)
    params = model.init(jax.random.key(0), X)
    template = {f"blocks.{at}.fc.weight": np.zeros((4, 4), np.float32) for at in range(3)}
    rules = [fx.stack("blocks.{i}", "blocks")]
    merged = fx.export_state_dict(params, rules, template=template, like=fx.blueprint(model, X))
    x = X
    for name in template:
        x = x + np.tanh(x @ merged[name].T)
    np.testing.assert_allclose(x, model.apply(params, X), atol=1e-4)
