"""The primitives that discovery runs in NumPy give what JAX does."""

import jax
import numpy as np
import pytest

from fluximport.dataflow.unrolled import UnrolledGraph
from tests.support import normal


@pytest.mark.parametrize("padding", [(0, 0, 0), (2, 1, 0), (1, 0, 2), (-1, 2, 0), (2, -3, 1), (-2, -1, 1), (-4, 3, 0)])
def test_padding_before_after_and_between(padding):
    x, filler, config = normal(2, 3), np.float32(7), ((0, 1, 0), padding)
    program = jax.make_jaxpr(lambda x: jax.lax.pad(x, filler, config))(x)
    graph = UnrolledGraph(program, [x])
    padded = graph.constants[graph.outputs[0]]
    np.testing.assert_array_equal(padded, jax.lax.pad(x, filler, config))
