"""An unrolled graph computes what JAX computes, whatever holds the operations."""

from functools import partial
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fluximport as fx
from fluximport.dataflow.evaluation import Evaluation
from fluximport.dataflow.outline import outline
from fluximport.dataflow.primitives import Kind
from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.dataflow.views import LeafView
from tests.support import normal

WEIGHT = normal(8, 8)


def unrolled(function):
    return UnrolledGraph(jax.make_jaxpr(function)(WEIGHT), [LeafView.whole(0, WEIGHT.shape)])


def output_of(graph):
    values = graph.constants | {value: view.of(WEIGHT, (range(8), range(8))) for value, view in graph.views.items()}
    for node in graph.nodes:
        values.update(zip(node.results, graph.run(node, [values[x] for x in node.operands]), strict=True))
    return values[graph.outputs[0]]


def on_mesh(body, in_spec=P("a", "b"), out_spec=P("a", "b")):  # noqa: B008
    def function(w):
        mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))
        return jax.shard_map(body, mesh=mesh, in_specs=in_spec, out_specs=out_spec, check_vma=False)(w)

    return function


PROGRAMS = {
    "calls": lambda w: jax.checkpoint(jax.jit(lambda w: jax.nn.relu(w @ w)))(w),
    "reversed scan": lambda w: lax.scan(lambda x, row: (x * row, x + row), w[0], w, reverse=True)[1],
    "counted while": lambda w: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w), (0, w))[1],
    "open while": lambda w: lax.while_loop(lambda x: jnp.abs(x).sum() < 500, lambda x: 2 * x, w),
    "batched while": lambda w: w * jax.vmap(partial(lax.while_loop, lambda n: n < 3, lambda n: n + 2))(jnp.arange(8)),
    "barrier": lambda w: jnp.subtract(*lax.optimization_barrier((w, w @ w))),
    "custom batching": jax.custom_batching.sequential_vmap(jnp.sin),
    "linear solve": lambda w: lax.custom_linear_solve(lambda x: x * w, w @ w, lambda _, b: b / w),
    "branches": lambda w: lax.switch((w[0, 0] < 9).astype(int), [jnp.sin, jnp.cos, jnp.tanh], w),
    "psum": on_mesh(lambda x: lax.psum(x, "a"), out_spec=P(None, "b")),
    "pmax": on_mesh(lambda x: lax.pmax(x, ("a", "b")) + x),
    "two axes on one": on_mesh(lambda x: x * lax.axis_index("a"), P(("b", "a")), P(None, ("a", "b"))),
    "tiled all_gather": on_mesh(lambda x: lax.all_gather(x, "a", axis=1, tiled=True)),
    "all_gather": on_mesh(lambda x: lax.all_gather(x, ("b", "a"))),
    "tiled psum_scatter": on_mesh(lambda x: lax.psum_scatter(x, "b", scatter_dimension=1, tiled=True)),
    "psum_scatter": on_mesh(lambda x: lax.psum_scatter(x.reshape(2, 2, 4), "b")),
    "all_to_all": on_mesh(lambda x: lax.all_to_all(x.reshape(2, 2, 4), "a", 0, 1)),
    "ppermute": on_mesh(lambda x: lax.ppermute(x, "a", [(0, 1)])),
    "scan on a mesh": on_mesh(lambda x: lax.scan(lambda c, row: (lax.psum(c * row, "b"), c), x[0], x)[1]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_graph_gives_the_result_of_jax(name):
    function = PROGRAMS[name]
    program, expected = jax.make_jaxpr(function)(WEIGHT), jax.jit(function)(WEIGHT)
    np.testing.assert_allclose(output_of(unrolled(function)), expected, rtol=1e-5, atol=1e-5)
    if "shard_map" not in str(program):  # The tests of verification run those, on arrays that are sharded.
        (result,) = Evaluation(program, [WEIGHT], watch=lambda *_: None).run()
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    assert not any("let" in str(node.params) for node in outline(program).nodes), "a node still holds a program"


def moved_at_random(x, random):
    """The array after one operation that only moves or drops its elements."""
    axis = random.randrange(x.ndim)
    start = random.randrange(x.shape[axis])
    size = random.randint(1, x.shape[axis] - start)
    moves = [
        lambda: x.transpose(random.sample(range(x.ndim), x.ndim)),
        lambda: x.reshape(random.choice([n for n in (1, 2, 3, 4) if x.size % n == 0]), -1),
        lambda: jnp.broadcast_to(x, (2, *x.shape)),
        lambda: lax.slice_in_dim(x, start, start + size, axis=axis),
        lambda: lax.dynamic_slice_in_dim(x, start + 1, size, axis),
        lambda: jnp.split(x, [start], axis)[1],
        lambda: jnp.atleast_1d(jnp.unstack(x, axis=axis)[start]),
        lambda: jnp.flip(x, axis),
        lambda: x[..., ::2],
    ]
    return random.choice(moves)()


def test_a_view_that_follows_random_moves_has_the_elements_that_jax_gives():
    views = 0
    for seed in range(60):

        def function(w, seed=seed):
            random = Random(seed)
            return moved_at_random(moved_at_random(moved_at_random(w, random), random), random)

        graph = unrolled(function)
        views += not graph.nodes
        np.testing.assert_array_equal(output_of(graph), jax.jit(function)(WEIGHT), err_msg=f"seed {seed}")
    assert 20 < views < 60


def test_a_weight_that_is_gathered_from_its_shards_is_still_a_view_of_its_leaf():
    graph = unrolled(on_mesh(lambda w: jnp.ones((3, 8)) @ lax.all_gather(w, "a", tiled=True), P("a"), P()))
    assert [node.kind for node in graph.nodes] == [Kind.MATMUL]
    assert list(graph.views.values()) == [LeafView.whole(0, (8, 8))]


def test_an_unknown_primitive_is_one_node_and_running_it_names_it():
    kernel = Primitive("my_kernel")
    kernel.def_abstract_eval(lambda x: x)
    assert [node.primitive for node in outline(jax.make_jaxpr(kernel.bind)(WEIGHT)).nodes] == ["my_kernel"]
    with pytest.raises(fx.RuleError, match="my_kernel cannot run"):
        output_of(unrolled(kernel.bind))
