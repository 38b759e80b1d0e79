"""Spotting linear layers that take a flattened feature map.

Flax flattens channels last and PyTorch channels first, and the kernel has the same shape either way.
"""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from fluximport.rules.layers.conv import Conv
from fluximport.rules.layers.kind import Layer
from fluximport.rules.layers.linear import Linear
from fluximport.rules.model import Path, suggests_flatten

_MARK = "fluximport:"
# After one of these, the order of the features is the model's own doing.
_REORDERING = {"transpose", "dot_general", "gather", "name"}


def mark(x: Any, path: Path, input_axes: int) -> None:
    """Label the input of the linear layer at `path` in the program being traced. Several axes count as flattened."""
    if isinstance(x, jax.Array):
        features = x.reshape(*x.shape[:-input_axes], -1) if input_axes > 1 else x
        checkpoint_name(features, _MARK + json.dumps(path))


def flattened_inputs(program: Jaxpr) -> Iterator[tuple[Path, tuple[int, ...]]]:
    """Each marked layer whose input holds a convolution's output, flattened as it lay, and that map's shape."""
    makers = {variable: equation for equation in program.eqns for variable in equation.outvars}
    for equation in program.eqns:
        for inner in equation.params.values():
            if isinstance(inner, Jaxpr | ClosedJaxpr):
                yield from flattened_inputs(inner.jaxpr if isinstance(inner, ClosedJaxpr) else inner)
        label = equation.params["name"] if equation.primitive.name == "name" else ""
        if label.startswith(_MARK) and (feature_map := _feature_map(equation.invars[0], makers)):
            yield tuple(json.loads(label.removeprefix(_MARK))), feature_map


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def _feature_map(variable: Any, makers: Mapping[Var, JaxprEqn]) -> tuple[int, ...]:
    width = _shape(variable)[-1]
    found: tuple[int, ...] = ()
    while isinstance(variable, Var) and (equation := makers.get(variable)) and equation.invars:
        if equation.primitive.name in _REORDERING:
            break
        if equation.primitive.name == "conv_general_dilated":
            return found if found[-1:] == _shape(variable)[-1:] else ()
        if equation.primitive.name == "concatenate" and not found:
            return next(filter(None, (_feature_map(part, makers) for part in equation.invars)), ())
        variable = max(equation.invars, key=lambda each: math.prod(_shape(each)))
        if equation.primitive.name == "reshape" and not found:
            tails = (_shape(variable)[-rank:] for rank in (2, 3, 4))
            found = next((tail for tail in tails if math.prod(tail) == width and 1 < tail[-1] < width), ())
    return ()


def suspects(layers: Mapping[Path, Layer], shapes: Mapping[Path, tuple[int, ...]]) -> list[Path]:
    """Where the data flow is unknown: linear layers whose input width only a flattened map explains."""

    def kernels(kind: type[Layer]) -> dict[Path, tuple[int, ...]]:
        found = {path: shapes.get((*path, "kernel"), ()) for path, layer in layers.items() if type(layer) is kind}
        return {path: shape for path, shape in found.items() if len(shape) >= 2}

    channels = {shape[-1] for shape in kernels(Conv).values()}
    widths = {shape[-1] for shape in shapes.values() if shape} if channels else set()
    return [
        path
        for path, shape in kernels(Linear).items()
        if suggests_flatten(math.prod(shape[: getattr(layers[path], "input_axes", 1)]), channels, widths)
    ]
