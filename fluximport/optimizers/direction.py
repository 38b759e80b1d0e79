"""Whether an optax transformation keeps its momentum with PyTorch's sign.

PyTorch steps against its momentum. Two chains with the same state can mean opposite things by it:

    chain(trace(0.9), scale(-0.01))    the trace sums gradients, and the step goes against it
    chain(scale(-0.01), trace(0.9))    the trace sums steps, as in optax.lars and optax.rmsprop

PyTorch's momentum would send the second uphill, and a hundred times too far. No state shows which chain it belongs
to, so two trial updates do, on parameters of one element each.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fluximport.optimizers.adamax import example_update, update_error
from fluximport.optimizers.optax_state import Field, fields_of
from fluximport.optimizers.torch_state import OptimizerKind
from fluximport.targets.trees import Keys, entries_of


def reversed_parameters(transformation: Any, params: Any, kind: OptimizerKind, *, maximizes: bool) -> set[Keys]:
    """The parameters that would step along PyTorch's momentum, where they should step against it."""
    one_element_each = jax.tree.map(lambda leaf: np.zeros((1,) * leaf.ndim, np.float32), params)
    try:
        return _reversed(transformation, one_element_each, kind, maximizes)
    except Exception:  # The transformation may need the real shapes, as it does if it holds masks.
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), params)
    try:
        return _reversed(transformation, zeros, kind, maximizes)
    except Exception as error:  # Its code may raise anything.
        raise update_error(error, "shows the sign of its momentum") from error


def _reversed(transformation: Any, zeros: Any, kind: OptimizerKind, maximizes: bool) -> set[Keys]:
    initial = transformation.init(zeros)
    fields = fields_of(initial)

    def state_with_ones(is_chosen: Callable[[Field], bool]) -> Any:
        leaves, structure = jax.tree.flatten(initial)
        pairs = zip(fields, leaves, strict=True)
        changed = [np.ones_like(leaf) if is_chosen(field) else leaf for field, leaf in pairs]
        return jax.tree.unflatten(structure, changed)

    # The counts start at 1, since a warm-up has no rate at step 0.
    moving = state_with_ones(lambda field: field.is_step_count() or field.is_moment(kind))
    steps, _ = example_update(transformation, zeros, moving, zeros)
    along_momentum = {entry.keys for entry in entries_of(steps) if _is_positive(entry.leaf)}
    if maximizes or not along_momentum:
        return along_momentum

    # A bare `optax.trace` gives its momentum as the step too, for the caller to scale. But that sums gradients.
    ones = jax.tree.map(np.ones_like, zeros)
    _, after = example_update(transformation, ones, state_with_ones(Field.is_step_count), zeros)
    pairs = zip(fields, jax.tree.leaves(after), strict=True)
    return along_momentum & {field.below for field, leaf in pairs if field.is_moment(kind) and not _is_positive(leaf)}


def _is_positive(array: Any) -> bool:
    return bool((np.asarray(array).real > 0).any())
