"""Making a rule or a step from its call, so that no text is ever run."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

from fluximport.rules.calls import Call, Expression
from fluximport.rules.sizes import ModelSize


def build(value: Any, number_for: Callable[[ModelSize], float] | None = None) -> Any:
    """The rule or step that a call makes, or an argument with the same done for all that it holds.

    With `number_for`, each `fx.size` among the arguments becomes that function's number for it.
    """
    if isinstance(value, Call):
        function = getattr(importlib.import_module("fluximport"), value.function)
        made = function(*build(value.arguments, number_for), **build(value.options, number_for))
        return number_for(made) if number_for and isinstance(made, ModelSize) else made
    if isinstance(value, Expression):
        return value.value
    if isinstance(value, Mapping):
        return {key: build(item, number_for) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(build(item, number_for) for item in value)
    return value
