"""Telling a model's arrays from the other things that it holds."""

import gc
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import jax

from fluximport.errors import RuleError
from fluximport.targets.flax_types import loaded_classes
from fluximport.text import printable


def is_array(leaf: Any) -> bool:
    """True for an abstract or lazy array too."""
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def is_scalar(leaf: Any) -> bool:
    """Whether it is one of Python's numbers."""
    return isinstance(leaf, bool | int | float | complex) and not is_array(leaf)


def holds_arrays(tree: Any) -> bool:
    return any(map(is_array, jax.tree.leaves(tree)))


def require_no_weights(leaf: Any, path: str) -> None:
    """Refuse an object that is no pytree but has floating arrays among its attributes, as they would be passed over."""
    if isinstance(leaf, loaded_classes("penzai.core.variables", "Parameter", "StateVariable")):
        raise RuleError(
            f"{printable(path) or 'the model'} is a mutable Penzai variable. Pass pz.freeze_variables(model)."
        )
    pending, seen = [leaf], set()
    while pending:
        item = pending.pop()
        if is_array(item) and getattr(item.dtype, "kind", "f") in "fcV":
            raise RuleError(
                f"{printable(path) or 'the model'} is a {type(leaf).__name__} that holds arrays and is no pytree. "
                "Make it a dataclass, or register it with jax.tree_util."
            )
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen.add(id(item))
            children = item.values() if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else ()
            pending += [*children, *getattr(item, "__dict__", {}).values()]


def reaches(root: Any, is_sought: Callable[[Any], bool]) -> bool:
    """Whether `root` refers to a sought object by any chain of references, closures included."""
    pending, seen = [root], set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | str | int | float):
            continue
        seen.add(id(item))
        if is_sought(item):
            return True
        if isinstance(item, FunctionType):
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            pending += gc.get_referents(item)
    return False
