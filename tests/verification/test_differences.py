"""A refusal names the first layer that differs, the likely cause, and the line of the JAX source."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from fluximport.cli.main import main
from tests.parity.twins import torch_module
from tests.support import randomized
from tests.verification.test_verdicts import X, fc, model_of, verify


def rotate(xp, x, base):
    angles = xp.arange(x.shape[1])[:, None] * base ** (-xp.arange(4) / 4)
    first, second, cos, sin = x[..., :4], x[..., 4:], xp.cos(angles), xp.sin(angles)
    return xp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def torch_block(m, x):
    h = m.norm(x)
    q, k = rotate(torch, m.q(h), 1e4), rotate(torch, m.k(h), 1e4)
    x = x + m.o(nn.functional.scaled_dot_product_attention(q, k, m.v(h)))
    return x + m.down(m.act(m.up(x)))


def transformer():
    def block():
        layers = {name: nn.Linear(8, 8) for name in ("q", "k", "v", "o", "up", "down")}
        return torch_module(torch_block, norm=nn.LayerNorm(8, eps=1e-2), act=nn.SiLU(), **layers)

    return model_of(lambda m, x: m.blocks(x).tanh(), blocks=nn.Sequential(block(), block()))


def jax_block(w, x, fault):
    centred = x - x.mean(-1, keepdims=True)
    h = centred * jax.lax.rsqrt(x.var(-1, keepdims=True) + (1e-6 if fault == "epsilon" else 1e-2))
    h = h * w["norm"]["weight"] + w["norm"]["bias"]
    q, k, v = (fc(w[name], h) for name in "qkv")
    q, k = (rotate(jnp, each, 5e5 if fault == "rotary" else 1e4) for each in (q, k))
    attended = jax.nn.softmax(q @ k.mT / (8 if fault == "scale" else 8**0.5)) @ v
    x = x + (attended @ w["o"]["weight"].T + w["o"]["bias"])
    hidden = x @ w["up"]["weight"].T + (0 if fault == "bias" else w["up"]["bias"])
    hidden = jax.nn.relu(hidden) if fault == "activation" else jax.nn.silu(hidden)
    return fc(w["down"], hidden) * (2 if fault == "factor" else 1) + x


def jax_transformer(w, x, fault):
    x = jax_block(w["blocks"]["1"], jax_block(w["blocks"]["0"], x, None), fault)
    return x + 0 if fault == "end" else jnp.tanh(x)


@pytest.mark.parametrize(
    ("fault", "layer", "cause", "source"),
    [
        ("epsilon", "blocks.1.norm", "epsilon is 0.01 in PyTorch and 1e-06 in JAX", '"epsilon"'),
        ("rotary", "blocks.1.o", "rotary base (rope theta) is 10000 in PyTorch and 500000 in JAX", "base **"),
        ("scale", "blocks.1.o", "Attention comes just before it", '"scale"'),
        ("transposed", "blocks.1.o", "transposed the wrong way", "attended @"),
        ("bias", "blocks.1.up", "the bias is missing", '"bias" else'),
        ("activation", "blocks.1.act", "PyTorch applies silu(x) here, and JAX relu(x)", '"activation"'),
        ("factor", "blocks.1", "a residual, a scale", '"factor"'),
        ("end", "<model>", "PyTorch applies tanh(x) here, and JAX no activation", '"end"'),
    ],
)
def test_a_fault_in_a_plain_function_is_found(fault, layer, cause, source):
    rules = [fx.param("blocks.1.o.weight", [fx.transpose()])] if fault == "transposed" else []
    verdict = verify(transformer(), lambda w, x: jax_transformer(w, x, fault), rules=rules)
    difference = verdict.difference
    assert not verdict and difference.layer == layer, verdict
    assert cause in difference.cause, verdict
    # In attention, any line between the projections may be at fault.
    lines = difference.lines if fault == "scale" else difference.lines[:2]
    assert any(source in line.text and line.file == __file__ for line in lines), verdict
    assert f"{difference.lines[0].file}:{difference.lines[0].number}" in str(verdict)


def test_the_same_function_without_a_fault_is_verified():
    verdict = verify(transformer(), lambda w, x: jax_transformer(w, x, None))
    assert verdict and verdict.difference is None


class Strided(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Conv(4, (3, 3), 2, name="conv")(x)


def test_a_linen_layer_is_found_at_the_users_line():
    model, x = model_of(lambda m, x: m.conv(x), conv=nn.Conv2d(3, 4, 3, 2, padding=1)), torch.randn(2, 3, 10, 10)
    like = fx.blueprint(Strided(), x.permute(0, 2, 3, 1).numpy())
    difference = fx.verify_rules(model.state_dict(), [], fx.record_torch(model, x), like=like).difference
    assert difference.layer == "conv" and "padding" in difference.cause
    assert "linen.Conv" in difference.lines[0].text


class Nnx(nnx.Module):
    def __init__(self):
        self.a, self.b = (nnx.Linear(8, 8, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, x):
        hidden = nnx.gelu(self.a(x))
        return self.b(hidden)


class Equinox(eqx.Module):
    a: eqx.nn.Linear
    b: eqx.nn.Linear

    def __init__(self):
        self.a, self.b = (eqx.nn.Linear(8, 8, key=jax.random.key(0)) for _ in range(2))

    def __call__(self, x):
        hidden = jax.nn.gelu(jax.vmap(self.a)(x))
        return jax.vmap(self.b)(hidden)


@pytest.mark.parametrize("port", [Nnx, Equinox])
def test_an_activation_that_pytorch_lacks_is_found(port):
    model = model_of(lambda m, x: m.b(m.a(x)), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    trace = fx.record_torch(model, X[0])
    difference = fx.verify_rules(model.state_dict(), [], trace, like=fx.blueprint(port(), X[0].numpy())).difference
    assert (difference.layer, difference.input_agreed) == ("b", False)
    assert "PyTorch no activation function" in difference.cause
    assert difference.lines[0].text.startswith("hidden = ")


def test_a_model_in_training_mode_is_named():
    model = model_of(lambda m, x: m.drop(m.a(x)), a=nn.Linear(8, 8), drop=nn.Dropout()).train()
    with pytest.warns(UserWarning, match="training mode"):
        verdict = verify(model, lambda w, x: fc(w["a"], x))
    assert not verdict and "model.eval()" in verdict.difference.cause


PORT = """
import jax, numpy as np, fluximport as fx
RULES = [fx.param("weight", [fx.transpose()], to="w")]
shapes, x = {"w": np.zeros((8, 8), np.float32)}, jax.ShapeDtypeStruct((2, 6, 8), np.float32)
right = fx.blueprint(shapes, x, call=lambda p, x: x @ p["w"])
wrong = fx.blueprint(shapes, x, call=lambda p, x: x @ p["w"].T)
flat = fx.blueprint(shapes, x, call=lambda p, x: (x @ p["w"]).ravel())
pick = lambda ours, theirs: (ours, theirs.ravel())
"""


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--like port.py:right", 0, "Verified"),
        ("--like port.py:wrong", 1, "Not verified"),
        ("--like port.py:flat", 1, "outputs="),
        ("--like port.py:flat --outputs port.py:pick", 0, "as outputs= picks them"),
    ],
)
def test_the_command_prints_the_verdict(options, status, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    model = randomized(nn.Linear(8, 8, bias=False))
    torch.save(model.state_dict(), "model.pt")
    fx.record_torch(model, X).save("trace.safetensors")
    (tmp_path / "port.py").write_text(PORT)
    assert main(f"verify model.pt --trace trace.safetensors --rules port.py {options}".split()) == status
    assert words in capsys.readouterr().out
