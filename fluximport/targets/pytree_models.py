"""Learning a model that is a pytree or a dataclass of arrays, as an Equinox module is."""

from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.targets import equinox_models
from fluximport.targets.blueprints import Blueprint
from fluximport.targets.dataclass_nodes import from_nodes, to_nodes
from fluximport.targets.leaves import is_array, is_scalar, reaches
from fluximport.targets.target import Parts, Target, under

_REFERS_TO_ITSELF = (
    "the model in like= keeps a bound method or a closure that reaches its own weights, which the result would "
    "still use. Pass those weights as arguments when the model runs."
)


def parts_of(model: Any, example: Blueprint | None) -> Parts:
    tree = to_nodes(model)
    leaves, layout = jax.tree.flatten(tree)
    if not any(is_array(leaf) or is_scalar(leaf) for leaf in leaves) and not callable(model) and leaves:
        raise RuleError(
            f"the model is a {type(model).__name__} that holds no array. Pass a pytree of arrays or "
            "ShapeDtypeStructs, an NNX or Equinox module, a function that builds one, or an fx.blueprint."
        )
    parts = Parts(tree, static=layout, ready=equinox_models.for_inference)
    if tree is not model:
        parts.finish = from_nodes
        parts.ready = lambda filled: equinox_models.for_inference(from_nodes(filled))
    if example or callable(model):
        parts.layers, parts.has_settings = {}, True
    equinox_models.describe_modules(parts)
    if functions := [leaf for leaf in leaves if callable(leaf)]:
        weights = {id(leaf) for leaf in leaves if is_array(leaf)}
        if reaches(functions, lambda item: id(item) in weights):
            parts.problem = _REFERS_TO_ITSELF
    return parts


def pytree_target(model: Any, example: Blueprint | None, mesh: Mesh | None) -> Target:
    return Target(parts_of(model, example), example, context=partial(under, mesh))
