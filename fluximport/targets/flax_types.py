"""Recognising Flax's objects without importing Flax, which is slow to load and which a new JAX can break.

An object can only be one of Flax's if the user has imported the module that defines its class.
"""

import sys
from typing import Any


def loaded_classes(module_name: str, *names: str) -> tuple[type[Any], ...]:
    """The named classes of a module, for `isinstance`. There are none if nothing has imported the module."""
    module = sys.modules.get(module_name)
    if module is None:
        return ()
    return tuple(getattr(module, name) for name in names)


def is_nnx(value: Any, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these classes of `flax.nnx`."""
    return isinstance(value, loaded_classes("flax.nnx", *class_names))


def is_linen(value: Any, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these classes of `flax.linen`."""
    return isinstance(value, loaded_classes("flax.linen", *class_names))
