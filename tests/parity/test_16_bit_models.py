"""A Flax model in bfloat16 is compared in float32, so that its rounding hides no fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import fluximport as fx
from tests.parity.twins import SEQUENCES, WIDTH, linen_module, nnx_module
from tests.support import randomized

X = torch.tensor(SEQUENCES).bfloat16()


def their_trace(dtype=torch.bfloat16):
    layers = [nn.Linear(WIDTH, WIDTH), nn.GELU("tanh"), nn.Linear(WIDTH, WIDTH)]
    model = randomized(nn.Sequential(*layers)).to(dtype)
    return model.state_dict(), fx.record_torch(model, X.to(dtype))


def compare(library, between, dtype=torch.bfloat16, **options):
    state, theirs = their_trace(dtype)
    rules = [fx.linear("0", to="up"), fx.linear("2", to="down")]
    weights = fx.import_torch_ckpt(state, rules, dtype=jnp.bfloat16)
    if library == "linen":
        model = linen_module(lambda _, x: linen.Dense(WIDTH, name="down")(between(linen.Dense(WIDTH, name="up")(x))))
        model = model.bind(weights)
    else:
        layers = {name: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)) for name in ("up", "down")}
        model = nnx_module(lambda m, x: m.down(between(m.up(x))), **layers)
        nnx.update(model, weights["params"])
    ours = fx.record_flax(model, jnp.asarray(X.float().numpy(), jnp.bfloat16))
    return fx.compare_traces(theirs, ours, rules, **options)


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_a_right_port_agrees_to_float32_and_an_error_of_one_percent_shows(library):
    report = compare(library, jax.nn.gelu)
    assert report.ok, report
    assert max(row.relative for row in report.rows) < 1e-5
    assert compare(library, lambda x: jax.nn.gelu(x) * (1 + 2**-7)).first == "2"


def test_weights_that_only_the_port_has_rounded_are_named():
    report = compare("nnx", jax.nn.gelu, torch.float32)
    assert not report.ok
    assert "The Flax model holds its weights" in str(report)


def test_a_model_that_cannot_run_in_float32_gets_no_ok_by_default():
    def in_numpy(x):
        return jax.nn.gelu(np.asarray(x))

    with pytest.raises(fx.FluxImportError, match=r"recorded in bfloat16.*rtol=0\.05"):
        compare("nnx", in_numpy)
    assert compare("nnx", in_numpy, rtol=0.05).ok


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_each_turn_of_a_scan_is_recorded_in_float32(library):
    if library == "linen":
        body = type(linen_module(lambda _, x, __: (linen.Dense(WIDTH, dtype=x.dtype, name="fc")(x), None)))
        scan = linen.scan(body, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        model = linen_module(lambda _, x: scan(name="layers")(x, None)[0])
        variables = model.init(jax.random.key(0), jnp.zeros(WIDTH, jnp.bfloat16))
        model, kernels = model.bind(variables), variables["params"]["layers"]["fc"]["kernel"]
    else:
        keys = jax.random.split(jax.random.key(0))
        layers = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, dtype=jnp.bfloat16, rngs=nnx.Rngs(key)))(keys)
        turn = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)
        model, kernels = nnx_module(lambda m, x: turn(x, m.layers), layers=layers), layers.kernel[...]
    x = X.float().numpy()
    trace = fx.record_flax(model, jnp.asarray(x, jnp.bfloat16))
    name = "layers.fc" if library == "linen" else "layers"
    outputs = [trace[name], trace[f"{name}#2"]]
    np.testing.assert_allclose(outputs, [x @ kernels[0], x @ kernels[0] @ kernels[1]], atol=1e-5)
