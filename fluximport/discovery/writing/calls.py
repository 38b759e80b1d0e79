"""Making rules and steps from their calls, so that no text is ever run."""

from collections.abc import Mapping
from typing import Any

import fluximport as fx
from fluximport.rules.calls import Call, Expression


def step(function: str, *arguments: Any, **options: Any) -> Call:
    return Call(function, arguments, options)


def build(value: Any) -> Any:
    """The rule or step that a call makes, or an argument with the same done for all that it holds."""
    if isinstance(value, Call):
        return getattr(fx, value.function)(*build(value.arguments), **build(value.options))
    if isinstance(value, Expression):
        return value.value
    if isinstance(value, Mapping):
        return {key: build(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(build(item) for item in value)
    return value
