"""A model's leaves in one form, whichever way the model was given."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh, Sharding

from fluximport.collector import collector_paused
from fluximport.errors import RuleError
from fluximport.rules.layers.kind import Layer
from fluximport.rules.layers.weight_norm import WeightNormWrapper
from fluximport.rules.model import Flow, Model, Path, Slot, Traced, Untraceable
from fluximport.targets.blueprints import Blueprint
from fluximport.targets.flax_types import is_linen, is_nnx
from fluximport.targets.leaves import is_array, is_scalar, require_no_weights
from fluximport.targets.trees import Entry, as_tree, entries_of, is_random_key
from fluximport.text import format_shape, printable

if TYPE_CHECKING:
    from fluximport.dataflow.graph import Program

_WEIGHT_COLLECTIONS = ("params", "batch_stats")
_RUNTIME_STATE = ("RngState", "Cache", "Intermediate", "Perturbation")


def under(mesh: Mesh | None) -> AbstractContextManager[Any]:
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def _unchanged(tree: Any) -> Any:
    return tree


@dataclass
class Parts:
    """A model taken apart."""

    tree: Any
    """A pytree of arrays or `ShapeDtypeStruct`s. Its other leaves are carried into the result as they are."""
    static: Any = None
    """The rest of the model."""
    layers: Mapping[Path, Layer] | None = None
    """The layer at each path. Rules are inferred only if this is given."""
    aliases: Mapping[Path, Sequence[Path]] = field(default_factory=dict)
    """The other paths of each shared leaf."""
    places: dict[Path, Path] = field(default_factory=dict)
    """The path by which rules find a leaf, where that is not its own."""
    optional: set[Path] = field(default_factory=set)
    """The bare arrays that are state and no weights."""
    finish: Callable[[Any], Any] = _unchanged
    """Makes the result from the filled tree."""
    ready: Callable[[Any], Any] = _unchanged
    """Makes the model to run, in inference mode, from the filled tree."""
    scope: Callable[[Any], AbstractContextManager[Any]] = contextlib.nullcontext
    """Makes what the model must run under from the filled tree, for a model that reads its weights from a scope."""
    fill: Callable[[Any], Any] | None = None
    """For a model that cannot be made anew: puts the filled tree in the user's own model, and returns that."""
    problem: str | None = None
    """Why no result can be made, though the leaves can be read."""
    has_settings: bool = False
    """Whether Python's numbers in the tree are settings, such as a dropout rate, and so have no slots."""
    bare_arrays_are_weights: bool = True
    """False where the weights are in boxes or collections, so that any other array is a constant."""
    may_have_collections: bool = True
    """False where a top-level key such as `params` is only the name of a layer."""


class Target:
    """A model's arrays, by slot.

    Args:
        example: How to run the model.
        initialise: A traceable function that gives the leaves of the tree, in order, with their initial values.
        context: What the model must be built and traced under.
    """

    @collector_paused()
    def __init__(
        self,
        parts: Parts,
        example: Blueprint | None = None,
        *,
        initialise: Callable[[], list[Any]] | None = None,
        context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self.infers = parts.layers is not None
        self.finish = parts.finish
        self.fill = parts.fill
        self.problem = parts.problem
        self.example = example
        self.context = context
        self._parts = parts
        self._layers = parts.layers or {}
        self._structure = jax.tree.structure(parts.tree)
        self._initialise = initialise
        self._has_collections = (
            parts.may_have_collections
            and isinstance(parts.tree, Mapping)
            and any(isinstance(parts.tree.get(name), Mapping) for name in _WEIGHT_COLLECTIONS)
        )
        self._leaves = [(self._slot(entry), entry) for entry in entries_of(parts.tree)]
        self.entries = {slot: entry for slot, entry in self._leaves if slot}
        self.carried = {entry.path for slot, entry in self._leaves if not slot}
        """The paths of the leaves that are not arrays, such as functions, which the result takes from the model."""
        self.numbers = {entry.path for slot, entry in self._leaves if not slot and is_scalar(entry.leaf)}
        """Those of them that are Python's numbers, such as a dropout rate or a count of steps."""
        self.model = Model(list(self.entries), self._layers, self._flow())

    def _flow(self) -> Flow | None:
        example = self.example
        runs_with_init = example is not None and is_linen(example.module, "Module")
        if example is None or not (runs_with_init or example.args or example.kwargs or example.call):
            return None
        arrays = filter(is_array, jax.tree.leaves((example.args, dict(example.kwargs))))
        return Flow(self._uses, may_take_map=any(len(array.shape) >= 3 for array in arrays))

    def _uses(self) -> Traced:
        # Most imports never read the data flow, and so do not load these.
        from fluximport.dataflow.uses import as_input, uses_in

        def marked(leaf: Any) -> Any:
            return as_input(leaf) if is_array(leaf) else leaf

        # The second try is for a model that needs the values of its example.
        for prepare in (marked, _unchanged):
            try:
                program, _ = self.trace(prepare=prepare)
            except Exception as error:  # The model's code may raise anything.
                failure = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
            else:
                # A failure to read the program is our own, and must not pass for the model's.
                return uses_in(program, list(self.entries))
        raise Untraceable(failure)

    def tree(self, leaves: Mapping[Slot, Any], numbers: Mapping[str, Any] | None = None) -> Any:
        """The model's tree with these leaves, and with new values for some of its `numbers`."""
        numbers = numbers or {}
        values = [leaves[slot] if slot else numbers.get(entry.path, entry.leaf) for slot, entry in self._leaves]
        return jax.tree.unflatten(self._structure, values)

    def forward(
        self,
        leaves: Mapping[Slot, Any],
        args: Sequence[Any] | None = None,
        *,
        prepare: Callable[[Any], Any] = _unchanged,
    ) -> Any:
        """The model's output with these leaves, in inference mode. It is pure, and can be traced.

        A slot that is left out has the model's own leaf. `args` replaces the example's positional arguments,
        and each leaf of the arguments passes through `prepare`.
        Enter `context()` around this, or around the outermost transform.
        """
        assert self.example is not None
        tree = self.tree({slot: entry.leaf for slot, entry in self.entries.items()} | dict(leaves))
        model = self._parts.ready(tree)
        example = self.example if args is None else replace(self.example, args=tuple(args))
        args, kwargs = jax.tree.map(prepare, example.arguments())
        with self._parts.scope(tree):
            return example.call(model, *args, **kwargs) if example.call else model(*args, **kwargs)

    def trace(
        self, args: Sequence[Any] | None = None, *, prepare: Callable[[Any], Any] = _unchanged
    ) -> tuple["Program", Any]:
        """The program of `forward`, with one input for each slot of `entries`, and the shapes of its output."""
        shapes = [
            jax.ShapeDtypeStruct(entry.leaf.shape, entry.leaf.dtype)
            if is_random_key(entry.leaf)
            else jax.ShapeDtypeStruct(slot.shape, jax.dtypes.canonicalize_dtype(slot.dtype))
            for slot, entry in self.entries.items()
        ]
        # The model may read a constant that it keeps on the host, such as a table of indices, in Python.
        constants = {
            slot
            for slot, entry in self.entries.items()
            if not slot.required and (isinstance(entry.leaf, np.ndarray) or is_scalar(entry.leaf))
        }

        def run(*values: Any) -> Any:
            leaves = {slot: value for slot, value in zip(self.entries, values, strict=True) if slot not in constants}
            output = as_tree(self.forward(leaves, args, prepare=prepare))
            return jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, output)

        with self.context():
            return jax.make_jaxpr(run, return_shape=True)(*shapes)

    def slots_of(self, tree: Any) -> dict[Slot, Entry]:
        """Pair the leaves of another tree of this model, which may be its bare params, with the slots."""
        slots = {slot.path: slot for slot in self.entries}
        found = {}
        for entry in entries_of(tree):
            if entry.path in self.carried or not (is_array(entry.leaf) or is_scalar(entry.leaf)):
                continue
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
            leaves = {slot: leaf for (slot, _), leaf in zip(self._leaves, self._initialise(), strict=True)}
            return [leaves[slot] for slot in slots]

        # The compiler drops the work for every leaf that is not returned.
        with self.context():
            values: list[Any] = jax.jit(chosen, out_shardings=list(shardings))()
        return values

    def _slot(self, entry: Entry) -> Slot | None:
        leaf, keys = entry.leaf, tuple(map(str, entry.keys))
        has_initial = self._initialise is not None or not isinstance(leaf, jax.ShapeDtypeStruct)
        if is_random_key(leaf):
            data = jax.eval_shape(jax.random.key_data, leaf)
            return Slot(entry.path, (), "", data.shape, data.dtype, False, has_initial)
        if is_scalar(leaf) and (entry.box is not None or not self._parts.has_settings):
            leaf = np.asarray(leaf)
        if not is_array(leaf):
            require_no_weights(leaf, entry.path)
            return None
        if entry.box is not None and is_nnx(entry.box, "Variable"):
            if is_nnx(entry.box, *_RUNTIME_STATE):
                return Slot(entry.path, (), "", tuple(leaf.shape), np.dtype(leaf.dtype), False, has_initial)
            collection = "batch_stats" if is_nnx(entry.box, "BatchStat") else "params"
            required = is_nnx(entry.box, "Param", "BatchStat")
        elif self._has_collections:
            collection, keys = keys[0], keys[1:]
            required = collection in _WEIGHT_COLLECTIONS
        else:
            # A bare array on an NNX module is a constant, which a checkpoint may or may not hold.
            owner = self._layers.get(keys[:-2])
            is_weight = self._parts.bare_arrays_are_weights and not is_scalar(entry.leaf)
            is_weight &= keys not in self._parts.optional
            collection, required = "params", is_weight or isinstance(owner, WeightNormWrapper)
        places = (self._parts.places.get(keys, keys), *self._parts.aliases.get(keys, ()))
        return Slot(entry.path, places, collection, tuple(leaf.shape), np.dtype(leaf.dtype), required, has_initial)
