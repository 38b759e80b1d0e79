"""Paths for the variables of a Keras model. Keras is never imported here: whoever has such a model has done that.

Keras's own paths will not do. A layer with no `name=` is `dense` in one model and `dense_7` in the next, as the
count runs through the whole process. So a layer's path comes from its place in its parent:

    self.fc = Dense(4)                          fc/kernel         an attribute
    self.blocks = [Dense(4), Dense(4)]          blocks/1/kernel   a list or a dict
    Dense(4, name="head")                       head/kernel       a name, in a Functional or Sequential model
    Sequential([Dense(4), ReLU(), Dense(4)])    2/kernel          a position
    Dense(4)(Dense(4)(x))                       dense_1/kernel    an automatic name, counted within the parent
"""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fluximport.errors import RuleError
from fluximport.nesting import nest
from fluximport.rules.model import Path
from fluximport.targets.flax_types import loaded_classes
from fluximport.text import printable

# The attributes in which Keras lists whatever a layer holds.
_BOOKKEEPING = ("_layers", "_trainable_variables", "_non_trainable_variables")
_PROJECTIONS = {"_query_dense": "query", "_key_dense": "key", "_value_dense": "value", "_output_dense": "out"}


class Placed(NamedTuple):
    """A layer or a variable, with every path that reaches it. The first is the one that messages and files show."""

    item: Any
    paths: list[Path]


def is_keras(value: Any, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these classes of `keras.layers`."""
    return isinstance(value, loaded_classes("keras.layers", *class_names))


def layers_of(model: Any) -> list[Placed]:
    """The model and all the layers in it, outer ones first."""
    found: dict[int, Placed] = {}

    def visit(layer: Any, path: Path, parents: tuple[int, ...]) -> None:
        if id(layer) in parents:
            return
        found.setdefault(id(layer), Placed(layer, [])).paths.append(path)
        for keys, child in _children(layer):
            visit(child, (*path, *keys), (*parents, id(layer)))

    visit(model, (), ())
    return list(found.values())


def own_variables(layer: Any) -> Iterator[tuple[Path, Any]]:
    """The weights that a layer holds itself, each under its attribute."""
    variables = [*layer._trainable_variables, *layer._non_trainable_variables]
    for keys, variable in _by_attribute(layer, variables):
        # `Dense` keeps its kernel as `_kernel`, behind a property.
        is_private = keys == (f"_{variable.name}",)
        yield (variable.name,) if is_private else keys, variable


def variables_of(model: Any) -> list[Placed]:
    """The model's weights, which are its variables less those of metrics and random generators."""
    found: dict[int, Placed] = {}
    for layer, paths in layers_of(model):
        for keys, variable in own_variables(layer):
            found.setdefault(id(variable), Placed(variable, [])).paths.extend((*path, *keys) for path in paths)
    if unreached := [weight.path for weight in model.weights if id(weight) not in found]:
        raise RuleError(f"the Keras model lists the weight {printable(unreached[0])}, which none of its layers holds")
    _require_distinct([paths[0] for _, paths in found.values()])
    return list(found.values())


def tree_of(model: Any) -> dict[str, Any]:
    """The model's weights, as nested dicts of JAX arrays."""
    require_usable(model)
    return nest((paths[0], variable.value) for variable, paths in variables_of(model))


def require_usable(model: Any) -> None:
    """Refuse a model that does not run on JAX, or that has yet to make some of its weights."""
    keras = sys.modules["keras"]
    if (backend := keras.backend.backend()) != "jax":
        raise RuleError(
            f"this Keras model runs on the {backend} backend, and only Keras 3 on JAX is supported. Set the "
            "environment variable KERAS_BACKEND=jax before Keras is imported."
        )
    advice = "Start the model with a keras.Input, or call it once on an example: model(x)."
    if not model.built:
        raise RuleError(f"the Keras model is not built, so it has no weights yet. {advice}")
    for layer, paths in layers_of(model):
        makes_weights_later = type(layer).build is not keras.layers.Layer.build
        if makes_weights_later and not layer.built:
            raise RuleError(
                f"the layer {printable('/'.join(paths[0]))} of the Keras model is not built, so it has no weights "
                f"yet. {advice} If the model never calls that layer, remove it, or call its build(input_shape)."
            )


def _require_distinct(paths: Sequence[Path]) -> None:
    taken = {path[:end] for path in paths for end in range(1, len(path))}
    for path in paths:
        if path in taken:
            raise RuleError(
                f"two parts of the Keras model have the path {printable('/'.join(path))}. Give one another name."
            )
        taken.add(path)


def _children(layer: Any) -> list[tuple[Path, Any]]:
    """The layers directly in this one, once for each of their paths. An empty path stands for the parent's own."""
    keras = sys.modules["keras"]
    # PyTorch has no module for either wrapper.
    if is_keras(layer, "RNN"):
        return [((), layer.cell)] if is_keras(layer.cell, "Layer") else []
    if is_keras(layer, "TimeDistributed"):
        return [((), layer.layer)]
    if isinstance(layer, keras.Sequential):
        return _in_sequence(layer.layers)
    children = _by_attribute(layer, layer._layers)
    if is_keras(layer, "Bidirectional"):
        # Its two layers have names such as `forward_lstm_7`, which hold the count of the process.
        return children
    if is_keras(layer, "MultiHeadAttention", "GroupQueryAttention"):
        children = [((_PROJECTIONS.get(keys[0], keys[0]), *keys[1:]), child) for keys, child in children]
    # A layer that is an attribute also answers to the name that it was given, unless that could mean another.
    taken = {spelling for keys, _ in children for spelling in (keys[0], "_".join(keys))}
    names = ["_".join(_keys(child.name)) for child in layer._layers]
    for name, child in zip(names, layer._layers, strict=True):
        if automatic_name(child) is None and name not in taken and names.count(name) == 1:
            children.append((_keys(child.name), child))
    return children


def _in_sequence(layers: Sequence[Any]) -> list[tuple[Path, Any]]:
    """The layers of a `Sequential`, by name and by position."""
    by_name = _by_name(layers)
    if any(re.fullmatch(r"(layers_)?\d+|layers", keys[0]) for keys, _ in by_name):
        # Rules take these names for positions.
        return by_name
    children = []
    for position, (keys, layer) in enumerate(by_name):
        paths = [keys, (str(position),)] if automatic_name(layer) is None else [(str(position),), keys]
        children += [(path, layer) for path in paths]
    return children


def _by_attribute(layer: Any, items: Sequence[Any]) -> list[tuple[Path, Any]]:
    """Some layers or variables that `layer` holds, under their attributes, or by name if they have none."""
    wanted = {id(item) for item in items}
    # A Functional model's private attributes are its graph, which holds each layer in several places.
    is_graph = isinstance(layer, sys.modules["keras"].Function)

    def search(value: Any, keys: Path) -> Iterator[tuple[Path, Any]]:
        if id(value) in wanted:
            yield keys, value
        elif isinstance(value, Mapping | list | tuple):
            for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from search(child, (*keys, *_keys(str(key))))

    found: list[tuple[Path, Any]] = []
    for name, value in vars(layer).items():
        if name not in _BOOKKEEPING and not (is_graph and name.startswith("_")):
            found += search(value, (name,))
    held = {id(item) for _, item in found}
    return found + _by_name([item for item in items if id(item) not in held])


def _by_name(items: Sequence[Any]) -> list[tuple[Path, Any]]:
    """Sibling layers or variables, under the names that they would have if the process had made no others."""
    automatic = [automatic_name(item) for item in items]
    in_order_made = sorted(set(filter(None, automatic)))
    named = []
    for item, own in zip(items, automatic, strict=True):
        name = item.name
        if own is not None:
            number = [other for other in in_order_made if other.stem == own.stem].index(own)
            name = f"{own.stem}_{number}" if number else own.stem
        named.append((_keys(name), item))
    return named


class AutomaticName(NamedTuple):
    stem: str
    number: int


def automatic_name(item: Any) -> AutomaticName | None:
    """The parts of a name such as `layer_normalization_3`, if Keras may have made it from the item's class."""
    parts = re.fullmatch(r"(.+?)(?:_([1-9]\d*))?", item.name, re.DOTALL)
    if parts is None:
        return None
    # Keras's snake case has no break beside a digit: `Conv2DTranspose` is `conv2d_transpose`.
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", type(item).__name__)
    return AutomaticName(parts[1], int(parts[2] or 0)) if parts[1] == words.lower() else None


def _keys(name: str) -> Path:
    """A layer may be named after PyTorch's module, dots included."""
    return tuple(name.split("."))
