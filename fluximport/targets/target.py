"""A model's leaves in one form, whichever way the model was given."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding

from fluximport.collector import collector_paused
from fluximport.errors import RuleError
from fluximport.rules.model import Kind, Layer, Model, Path, Slot
from fluximport.targets.trees import Entry, entries_of, is_random_key
from fluximport.text import format_shape, printable

_WEIGHT_COLLECTIONS = ("params", "batch_stats")
_RUNTIME_STATE = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


def under(mesh: Mesh | None) -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


class Target:
    """The leaves of `tree`, which are arrays or `ShapeDtypeStruct`s.

    Args:
        layers: The layer at each path. Rules are inferred only where these are known.
        aliases: The other paths of each shared leaf.
        initialise: A traceable function that gives the leaves, in order, with their initial values.
        context: What `initialise` must run under.
        finish: Makes the result from the filled tree.
        problem: Why no result can be made, though the leaves can be read.
    """

    @collector_paused()
    def __init__(
        self,
        tree: Any,
        *,
        layers: Mapping[Path, Layer] | None = None,
        aliases: Mapping[Path, Sequence[Path]] | None = None,
        initialise: Callable[[], list[Any]] | None = None,
        context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
        finish: Callable[[Any], Any] = lambda tree: tree,
        problem: str | None = None,
    ) -> None:
        self.infers = layers is not None
        self.finish = finish
        self.problem = problem
        self._layers = layers or {}
        self._structure = jax.tree.structure(tree)
        self._initialise = initialise
        self._context = context
        self._has_collections = isinstance(tree, Mapping) and any(
            isinstance(tree.get(name), Mapping) for name in _WEIGHT_COLLECTIONS
        )
        self.entries = {self._slot(entry, aliases or {}): entry for entry in entries_of(tree)}
        self.model = Model(list(self.entries), self._layers)

    def tree(self, leaves: Mapping[Slot, Any]) -> Any:
        return jax.tree.unflatten(self._structure, [leaves[slot] for slot in self.entries])

    def slots_of(self, tree: Any) -> dict[Slot, Entry]:
        """Pair the leaves of another tree of this model, which may be its bare params, with the slots."""
        slots = {slot.path: slot for slot in self.entries}
        found = {}
        for entry in entries_of(tree):
            if (slot := slots.get(entry.path) or slots.get(f"params/{entry.path}")) is None:
                raise RuleError(f"params has the leaf {printable(entry.path)}, and the model in like= does not")
            if slot.places and np.shape(entry.leaf) != slot.shape:
                raise RuleError(
                    f"{slot.path} is {format_shape(np.shape(entry.leaf))} in params, "
                    f"and {format_shape(slot.shape)} in the model in like="
                )
            found[slot] = entry
        return found

    def initial_values(self, wanted: Mapping[Slot, Sharding | None]) -> dict[Slot, Any]:
        """The model's own values for these leaves. No other leaf is ever initialised."""
        values = {slot: self.entries[slot].leaf for slot in wanted}
        by_devices: dict[frozenset[Any], list[Slot]] = {}
        for slot, sharding in wanted.items():
            if isinstance(values[slot], jax.ShapeDtypeStruct):
                by_devices.setdefault(frozenset(sharding.device_set if sharding else ()), []).append(slot)
        for slots in by_devices.values():
            values.update(zip(slots, self._compute(slots, [wanted[slot] for slot in slots]), strict=True))
        return values

    def _compute(self, slots: Sequence[Slot], shardings: Sequence[Sharding | None]) -> list[Any]:
        def chosen() -> list[Any]:
            assert self._initialise is not None
            leaves = dict(zip(self.entries, self._initialise(), strict=True))
            return [leaves[slot] for slot in slots]

        # The compiler drops the work for every leaf that is not returned.
        with self._context():
            values: list[Any] = jax.jit(chosen, out_shardings=list(shardings))()
        return values

    def _slot(self, entry: Entry, aliases: Mapping[Path, Sequence[Path]]) -> Slot:
        leaf, keys = entry.leaf, tuple(map(str, entry.keys))
        has_initial = self._initialise is not None or not isinstance(leaf, jax.ShapeDtypeStruct)
        if is_random_key(leaf):
            data = jax.eval_shape(jax.random.key_data, leaf)
            return Slot(entry.path, (), "", data.shape, data.dtype, False, has_initial)
        if isinstance(leaf, bool | int | float | complex):
            leaf = np.asarray(leaf)
        if not hasattr(leaf, "shape") or not hasattr(leaf, "dtype"):
            raise RuleError(
                f"{entry.path or 'the model'} is a {type(leaf).__name__}, not an array. Pass a pytree of arrays or "
                "ShapeDtypeStructs, an fx.blueprint, an NNX module, or a function that builds one."
            )
        if entry.box is not None and isinstance(entry.box, nnx.Variable):
            if isinstance(entry.box, _RUNTIME_STATE):
                return Slot(entry.path, (), "", tuple(leaf.shape), np.dtype(leaf.dtype), False, has_initial)
            collection = "batch_stats" if isinstance(entry.box, nnx.BatchStat) else "params"
            required = isinstance(entry.box, nnx.Param | nnx.BatchStat)
        elif self._has_collections:
            collection, keys = keys[0], keys[1:]
            required = collection in _WEIGHT_COLLECTIONS
        else:
            # A bare array on an NNX module is a constant, which a checkpoint may or may not hold.
            owner = self._layers.get(keys[:-2])
            collection, required = "params", not self.infers or (owner is not None and owner.kind is Kind.WEIGHT_NORM)
        places = (keys, *aliases.get(keys, ()))
        return Slot(entry.path, places, collection, tuple(leaf.shape), np.dtype(leaf.dtype), required, has_initial)
