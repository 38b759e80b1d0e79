"""Telling optax's Adamax from its Adam. They share a state class, so only the update shows which it is."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fluximport.dataflow.graph import Graph
from fluximport.dataflow.outline import outline
from fluximport.dataflow.primitives import Kind
from fluximport.errors import RuleError
from fluximport.optimizers.optax_state import fields_of
from fluximport.targets.trees import Keys

_SCALING = (Kind.MULTIPLY, Kind.REARRANGEMENT, Kind.SLICE)


def example_update(transformation: Any, gradients: Any, state: Any, params: Any) -> Any:
    """One update, with the extra arguments that optax's own transformations take."""
    extras = {"value": jnp.zeros(()), "grad": gradients, "value_fn": lambda params: jnp.zeros(())}
    return optax.with_extra_args_support(transformation).update(gradients, state, params, **extras)


def update_error(error: Exception, purpose: str) -> RuleError:
    return RuleError(
        f"one update of optimizer= could not be traced ({type(error).__name__}: {error}), and only that {purpose}. "
        "If it needs more arguments, give examples of them for this call: "
        "optimizer=optax.GradientTransformation(tx.init, functools.partial(tx.update, name=example))."
    )


def adamax_parameters(transformation: Any, params: Any) -> set[Keys]:
    """The parameters whose `nu` is a running maximum of gradients, and not a running mean of their squares."""
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)

    def update(state: Any, params: Any) -> Any:
        return example_update(transformation, params, state, params)

    try:
        state = jax.eval_shape(transformation.init, params)
        program = jax.make_jaxpr(update)(state, params)
    except Exception as error:  # The transformation's code may raise anything.
        raise update_error(error, "tells Adam from Adamax") from error
    graph = outline(program)
    # The program's first inputs are the leaves of the state.
    return {
        field.below
        for value, field in zip(graph.inputs, fields_of(state), strict=False)
        if field.is_moment("Adam") and field.name == "nu" and _is_maximized(graph, value)
    }


def _is_maximized(graph: Graph, moment: int) -> bool:
    """Whether a moment goes into a maximum with nothing but a decay on the way."""
    for node in graph.users.get(moment, ()):
        if node.kind is Kind.MAXIMUM:
            return True
        if node.kind in _SCALING and any(_is_maximized(graph, result) for result in node.results):
            return True
    return False
