"""Telling optax's Adamax from its Adam. They share a state class, so only the update shows which it is."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from fluximport.errors import RuleError
from fluximport.optimizers.optax_state import fields_of
from fluximport.targets.trees import Keys

_SCALING = ("mul", "convert_element_type")


def adamax_parameters(transformation: Any, params: Any) -> set[Keys]:
    """The parameters whose `nu` is a running maximum of gradients, and not a running mean of their squares."""
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)

    def update(state: Any, params: Any) -> Any:
        # These are the extra arguments that optax's own transformations take.
        extras = {"value": jnp.zeros(()), "grad": params, "value_fn": lambda params: jnp.zeros(())}
        return optax.with_extra_args_support(transformation).update(params, state, params, **extras)

    try:
        state = jax.eval_shape(transformation.init, params)
        jaxpr = jax.make_jaxpr(update)(state, params).jaxpr
    except Exception as error:  # The transformation's code may raise anything.
        raise RuleError(
            f"one update of optimizer= could not be traced ({type(error).__name__}: {error}), and only that tells "
            "Adam from Adamax. If it needs more arguments, give examples of them for this call: "
            "optimizer=optax.GradientTransformation(tx.init, functools.partial(tx.update, name=example))."
        ) from error
    moments = {
        variable: field.below
        for variable, field in zip(jaxpr.invars, fields_of(state), strict=False)
        if field.is_moment("Adam") and field.name == "nu"
    }
    return set(_maximized(jaxpr, moments))


def _maximized(jaxpr: Jaxpr, moments: dict[Var, Keys]) -> Iterator[Keys]:
    """The moments that go into a maximum with nothing but a decay on the way."""
    for equation in jaxpr.eqns:
        inputs = [moments.get(each) if isinstance(each, Var) else None for each in equation.invars]
        found = [keys for keys in inputs if keys is not None]
        if not found:
            continue
        if equation.primitive.name == "max":
            yield from found
        elif equation.primitive.name in _SCALING:
            moments[equation.outvars[0]] = found[0]
        for inner in jaxprs_in_params(equation.params):
            # A branch's index comes before the operands, so the two lists agree at their ends.
            pairs = zip(inner.invars[::-1], inputs[::-1], strict=False)
            yield from _maximized(inner, {variable: keys for variable, keys in pairs if keys is not None})
