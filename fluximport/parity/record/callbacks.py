"""Two ways to hand traced arrays to a Python function once they have values."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Send = Callable[[Callable[..., None], tuple[Any, ...], Any], Any]
"""Takes the function, its arguments and a module's output. Gives the output for the model to go on with."""


def in_program_order(function: Callable[..., None], arguments: tuple[Any, ...], output: Any) -> Any:
    """As an ordered effect, which the compiler neither drops nor moves. It needs a program on one device."""
    jax.debug.callback(function, *arguments, ordered=True)
    return output


def in_data_order(function: Callable[..., None], arguments: tuple[Any, ...], output: Any) -> Any:
    """As a step that the output depends on. Linen's `scan` checks its body, and takes any effect for a fault."""

    def call(*values: Any) -> Any:
        function(*values)
        return np.True_

    flag = jax.ShapeDtypeStruct((), bool)
    is_done = jax.pure_callback(call, flag, *jax.lax.stop_gradient(arguments), vmap_method="sequential")

    def delayed(leaf: Any) -> Any:
        is_traced = isinstance(leaf, jax.core.Tracer) and isinstance(leaf.dtype, np.dtype)
        return jnp.where(is_done, leaf, jnp.zeros_like(leaf)) if is_traced else leaf

    return jax.tree.map(delayed, output)


def wait_for(output: Any) -> None:
    """Let every call that was sent before `output` was computed arrive."""
    jax.block_until_ready(output)
    jax.effects_barrier()
