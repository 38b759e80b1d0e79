"""The exponential of the softmax, which is the largest cost of attention on a CPU after the products."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

# The minimax fit of 2^x on [-1/2, 1/2] that is exact at 0, highest power first. It is within 1e-7.
_COEFFICIENTS = (0.00132647291, 0.00967151264, 0.0555073374, 0.240222421, 0.693146978, 1.0)
_EXPONENT_BIAS, _MANTISSA_BITS = 127, 23


def softmax_exp(x: Array) -> Array:
    """`exp(x)` for `x` up to about 0. With no overflow to guard against, it is faster than XLA's."""
    if x.dtype != jnp.float32 or jax.default_backend() != "cpu":
        return jnp.exp(x)
    power = jnp.maximum(x * math.log2(math.e), -_EXPONENT_BIAS)
    whole = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = power - whole
    mantissa = jnp.full_like(x, _COEFFICIENTS[0])
    for coefficient in _COEFFICIENTS[1:]:
        mantissa = mantissa * fraction + coefficient
    # Adding 2^23 leaves the biased exponent in the lowest bits, and the shift makes it the float 2^whole.
    bits = lax.bitcast_convert_type(whole + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS), jnp.int32)
    return mantissa * lax.bitcast_convert_type(bits << _MANTISSA_BITS, jnp.float32)
