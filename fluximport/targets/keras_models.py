"""Learning a Keras 3 model's weights and layers, running it on other weights, and filling it.

Unlike every other model, a Keras model cannot be made anew around a tree of arrays, so an import fills the model
itself. That is the last step, and only `_fill` changes the model. Everything else works on the tree.
"""

import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from typing import Any

import jax
from jax.sharding import Mesh

from fluximport.errors import RuleError
from fluximport.rules.layers.keras import KerasCell, KerasSeparableConv, RenumberedLayers, flax_name
from fluximport.rules.layers.kind import Layer, describe
from fluximport.rules.model import Path
from fluximport.targets.blueprints import Blueprint
from fluximport.targets.keras_names import (
    Placed,
    automatic_name,
    is_keras,
    layers_of,
    own_variables,
    tree_of,
    variables_of,
)
from fluximport.targets.target import Parts, Target, under
from fluximport.text import printable


def keras_target(model: Any, example: Blueprint | None, mesh: Mesh | None) -> Target:
    tree = tree_of(model)
    layers, variables = layers_of(model), variables_of(model)
    places = _places(layers)
    parts = Parts(
        tree,
        layers=_kinds(layers) | _renumbered(layers),
        places={paths[0]: places[id(variable)][0] for variable, paths in variables},
        aliases={paths[0]: places[id(variable)][1:] for variable, paths in variables},
        ready=lambda _: model,
        scope=partial(_with_weights, variables),
        fill=partial(_fill, model, variables),
        may_have_collections=False,
    )
    if example is None or not (example.args or example.kwargs or example.call):
        example = _example_from_inputs(model) or example
    return Target(parts, example, context=partial(under, mesh))


def _kinds(layers: Sequence[Placed]) -> dict[Path, Layer]:
    """The kind of stock layer at each path."""
    backward = {id(layer.cell) for layer, _ in layers if is_keras(layer, "RNN") and layer.go_backwards}
    kinds: dict[Path, Layer] = {}
    for layer, paths in layers:
        kind = describe(layer)
        if isinstance(kind, KerasCell):
            kind = replace(kind, runs_backward=id(layer) in backward)
        for path in paths:
            if isinstance(kind, KerasSeparableConv):
                kinds |= {(*path, name): half for name, half in kind.halves().items()}
            elif kind is not None:
                kinds[path] = kind
    return kinds


def _renumbered(layers: Sequence[Placed]) -> dict[Path, Layer]:
    """Each group of siblings that is counted anew, under a path such as `dense_*` that no rule leads to."""
    groups: dict[Path, dict[str, Path]] = {}
    for layer, paths in layers:
        if (name := automatic_name(layer)) is None or not layer.weights:
            continue
        for path in paths:
            if path and re.fullmatch(rf"{re.escape(name.stem)}(_\d+)?", path[-1]):
                groups.setdefault((*path[:-1], f"{name.stem}_*"), {})[layer.name] = path
    return {
        place: RenumberedLayers(group)
        for place, group in groups.items()
        if any(name != path[-1] for name, path in group.items())
    }


def _places(layers: Sequence[Placed]) -> dict[int, list[Path]]:
    """The paths by which rules find each variable: under Flax's name for it, which stock rules use, and its own."""
    places: dict[int, list[Path]] = {}
    for layer, paths in layers:
        kind = describe(layer)
        for keys, variable in own_variables(layer):
            names = dict.fromkeys([flax_name(kind, keys), keys])
            places.setdefault(id(variable), []).extend((*path, *name) for name in names for path in paths)
    return {variable: list(dict.fromkeys(paths)) for variable, paths in places.items()}


def _example_from_inputs(model: Any) -> Blueprint | None:
    """A batch of one, if the model has `keras.Input`s that give every other size. With it the data flow is known."""
    inputs = getattr(model, "inputs", None)
    if not inputs or any(None in tensor.shape[1:] or tensor.dtype == "string" for tensor in inputs):
        return None
    shapes = [jax.ShapeDtypeStruct([size or 1 for size in tensor.shape], tensor.dtype) for tensor in inputs]
    if isinstance(model, sys.modules["keras"].Sequential):
        return Blueprint(model, (shapes[0],), {})
    return Blueprint(model, (sys.modules["keras"].tree.pack_sequence_as(model.input, shapes),), {})


def _paired(variables: Sequence[Placed], tree: Any) -> list[tuple[Any, Any]]:
    """Each variable with its array in the tree."""
    return [(variable, reduce(getitem, paths[0], tree)) for variable, paths in variables]


def _with_weights(variables: Sequence[Placed], tree: Any) -> AbstractContextManager[Any]:
    """A scope in which the model reads these weights, and in which whatever it assigns is dropped."""
    scope: AbstractContextManager[Any] = sys.modules["keras"].StatelessScope(
        _paired(variables, tree), initialize_variables=False
    )
    return scope


def _fill(model: Any, variables: Sequence[Placed], tree: Any) -> Any:
    """Put the arrays in the model's variables: all of them, or after an error none."""
    pairs = _paired(variables, tree)
    for (variable, array), (_, paths) in zip(pairs, variables, strict=True):
        if isinstance(array, jax.core.Tracer):
            raise RuleError("a Keras model cannot be filled under jax.jit or jax.grad. Import outside of it.")
        if array.dtype != variable.value.dtype:
            raise RuleError(
                f"dtype= asks for {array.dtype.name}, and the Keras variable {printable('/'.join(paths[0]))} is "
                f"{variable.dtype} for good. Drop dtype=, and build the model's layers with the dtype that you want."
            )
    before = [(variable, variable.value) for variable, _ in pairs]
    try:
        _assign(model, pairs)
    except BaseException:
        _assign(model, before)
        raise
    return model


def _assign(model: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
    for variable, array in pairs:
        variable.assign(array)
    for layer, _ in layers_of(model):
        if is_keras(layer, "Normalization"):
            # It computes with a copy of its statistics.
            layer.finalize_state()
