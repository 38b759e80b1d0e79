"""A widened program gives what the same function gives in float32."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import check_jaxpr, jaxpr_as_fun
from jax.sharding import Mesh, PartitionSpec

from fluximport.dataflow.widening import Widening, widen

RANDOM = np.random.default_rng(0)
STACK = (RANDOM.normal(size=(3, 8, 8)) / 2).astype(jnp.bfloat16)
X = RANDOM.normal(size=(4, 8)).astype(jnp.bfloat16)


def scanned(w, x):
    return jax.lax.scan(lambda h, layer: (jax.checkpoint(lambda h: jnp.tanh(h @ layer))(h), h), x, w)[1]


def sharded(w, x):
    specs = PartitionSpec(None, None, "model"), PartitionSpec()
    mesh = Mesh(np.array(jax.devices()[:2]), ("model",))

    def body(w, x):
        return jax.lax.psum(jax.nn.relu(x @ w[0]) @ w[1].T, "model")

    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=PartitionSpec())(w, x)


FUNCTIONS = {
    "scan": scanned,
    "shard_map": sharded,
    "loop": lambda w, x: jax.lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w[s[0]]), (0, x))[1],
    "cond": lambda w, x: jax.lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "scatter": lambda w, x: (x @ w[0]).at[jnp.array([0, 0, 2])].add(w[1, :3]),
    "pool": lambda w, x: jax.lax.reduce_window(x @ w[0], -jnp.inf, jax.lax.max, (2, 1), (2, 1), "VALID"),
    "conv": lambda w, x: jax.lax.conv(x.T[None], w.transpose(1, 2, 0), (1,), "SAME"),
    "ragged": lambda w, x: jax.lax.ragged_dot(x, w, jnp.array([1, 2, 1])),
    "softmax": lambda w, x: jax.nn.softmax(jnp.where(jnp.tri(4, 8) > 0, x @ w[0], -1e9)),
    "gelu": lambda w, x: jax.nn.gelu(x @ w[0]) / math.sqrt(8),
}
CONSTANTS = [math.sqrt(2 / math.pi), 0.044715, 8**-0.5]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_widened_program_is_the_function_in_float32(name, dtype):
    narrow = STACK.astype(dtype), X.astype(dtype)
    wide = [jnp.asarray(array, jnp.float32) for array in narrow]
    with np.errstate(over="ignore"):
        widening = Widening(jax.make_jaxpr(FUNCTIONS[name])(*narrow), CONSTANTS)
    check_jaxpr(widening.program.jaxpr)
    (got,) = jax.jit(jaxpr_as_fun(widening.program))(*wide)
    np.testing.assert_allclose(got, jax.jit(FUNCTIONS[name])(*wide), rtol=1e-5, atol=1e-6)
    assert not widening.still_rounded


def test_products_ask_for_full_precision_whatever_the_model_asked_for():
    program = widen(jax.make_jaxpr(lambda w, x: jnp.dot(x, w[0], precision="default"))(STACK, X))
    assert "HIGHEST" in jax.jit(jaxpr_as_fun(program)).lower(*program.in_avals).as_text()


@pytest.mark.parametrize("constants", [[], [0.31], [0.3, 0.3005]])
def test_a_constant_that_is_not_known_for_sure_stays_rounded(constants):
    widening = Widening(jax.make_jaxpr(lambda x: x * 0.3)(X), constants)
    assert list(widening.still_rounded) == ["the constant 0.3008"]
    assert jaxpr_as_fun(widening.program)(np.ones(X.shape, np.float32))[0][0, 0] == 0.30078125


def test_an_operation_on_bits_still_gets_its_own_dtype():
    def negated(x):
        bits = jax.lax.bitcast_convert_type(x, jnp.uint16) ^ np.uint16(0x8000)
        return jax.lax.bitcast_convert_type(bits, jnp.bfloat16)

    widening = Widening(jax.make_jaxpr(negated)(X))
    check_jaxpr(widening.program.jaxpr)
    np.testing.assert_array_equal(jaxpr_as_fun(widening.program)(X.astype(np.float32))[0], -X.astype(np.float32))
    assert list(widening.still_rounded) == ["the operands of bitcast_convert_type"]
