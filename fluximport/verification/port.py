"""The JAX side: importing with the rules, and running the model in float32."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fluximport.checkpoint import Checkpoint, open_checkpoint
from fluximport.dataflow.evaluation import constants_behind, evaluate, inputs_behind
from fluximport.dataflow.graph import Program
from fluximport.dataflow.widening import Widening, is_narrow
from fluximport.errors import FluxImportError
from fluximport.loading.importer import match, plan_import
from fluximport.meshes import mesh_of
from fluximport.parity.containers import Key, as_plain, entries_in, leaves_in
from fluximport.rules.engine.matching import Leaf, Matching
from fluximport.rules.model import Slot
from fluximport.rules.rule import Rule
from fluximport.targets import Blueprint, Target
from fluximport.targets.flax_types import is_linen
from fluximport.targets.leaves import is_array, is_scalar
from fluximport.targets.trees import as_tree, is_random_key
from fluximport.tensors import LazyTensor

_CORNER = 16


def import_leaves(
    checkpoint: Checkpoint, rules: Sequence[Rule], target: Target, sharding: Any, held_as: Mapping[str, Any]
) -> tuple[Matching, dict[Slot, Any]]:
    """Import as a user would, but with the values that PyTorch computed with, whatever the dtypes of the leaves.

    `held_as` has the 16-bit dtype of each of the checkpoint's tensors that PyTorch rounded when it loaded them.
    """
    source: Mapping[str, LazyTensor] = checkpoint
    if held_as:
        rounded = {name: checkpoint[name].astype(dtype, name) for name, dtype in held_as.items()}
        tensors = {**checkpoint, **rounded}
        source = tensors | {name: tensors[kept] for name, kept in checkpoint.ties.items()}
    with open_checkpoint(source) as weights:
        dtypes = {}
        if any(is_narrow(slot.dtype) for slot in target.entries):
            dtypes = {leaf.path: np.float32 for leaf in match(weights, rules, target).leaves if _would_be_rounded(leaf)}
        with plan_import(
            weights, rules, like=target, dtype=dtypes.get, sharding=sharding, unused="ignore", progress=False
        ) as plan:
            model = plan.load()
    return plan._matching, {slot: entry.leaf for slot, entry in target.slots_of(as_tree(model)).items()}


def _would_be_rounded(leaf: Leaf) -> bool:
    """Whether a leaf's own dtype has too few digits for its values."""
    if leaf.slot is None or not is_narrow(leaf.slot.dtype) or leaf.value.tensor.dtype.kind == "c":
        return False
    # A rule may compute more digits than the file has, as `offset(1)` does. A corner shows whether any would be lost.
    tensor = leaf.value.tensor
    corner = tensor.region([slice(0, min(size, _CORNER)) for size in tensor.shape]).astype(np.float32).read()
    with np.errstate(over="ignore"):
        return not np.array_equal(corner.astype(leaf.slot.dtype).astype(np.float32), corner)


class Port:
    """The JAX model with its imported leaves, after one run on an example.

    Attributes:
        slots: The leaves that are inputs of the program: all weights, and whatever else the checkpoint filled.
        output: What the model returned, as NumPy arrays in plain containers.
    """

    def __init__(
        self, target: Target, example: Blueprint, leaves: Mapping[Slot, Any], filled: set[Slot], constants: list[float]
    ) -> None:
        self.target = copy.copy(target)
        self.target.example = example
        self.slots = [slot for slot in leaves if slot.required or slot in filled]
        self.arrays = [jnp.asarray(leaves[slot]) for slot in self.slots]
        if mesh := _mesh_to_enter(target, self.arrays):
            self.target.context = functools.partial(jax.set_mesh, mesh)
        # The model is traced with the dtypes that it was written for. Only then is its program widened.
        types = {slot: _type_of(array, slot) for slot, array in zip(self.slots, self.arrays, strict=True)}
        self._program, self._structure = trace_model(self.target, leaves, types)
        self._constants = constants
        self.widening, self.output = self._run(nudges=False)

    def nudged_output(self) -> Any:
        """The output, had each constant that stays rounded been rounded from as far away as can be."""
        return self._run(nudges=True)[1]

    def _run(self, nudges: bool) -> tuple[Widening, Any]:
        with self.target.context():
            widening = Widening(self._program, self._constants, nudges=nudges)
            results = evaluate(widening.program, self.arrays)
        return widening, as_plain(self._structure, lambda _, number: _on_host(results[number]), is_scalar, entries_in)

    def slots_behind(self, places: Iterable[str]) -> set[Slot]:
        """The leaves that the outputs at these places depend on."""
        is_used = inputs_behind(self.widening.program, self._marked(places))
        return {slot for slot, used in zip(self.slots, is_used, strict=True) if used}

    def constants_behind(self, places: Iterable[str]) -> Iterator[Any]:
        """The program's own arrays that the outputs at these places depend on. They are sought only on demand."""
        yield from constants_behind(self.widening.program, self._marked(places))

    def _marked(self, places: Iterable[str]) -> list[bool]:
        """For each result of the program, whether it is at one of these places in the output."""
        wanted = set(places)
        return [place in wanted for place, _ in leaves_in(self._structure)]


def trace_model(
    target: Target, leaves: Mapping[Slot, Any], types: Mapping[Slot, jax.ShapeDtypeStruct]
) -> tuple[Program, Any]:
    """The model's program, and its output's containers with the number of a result in place of each array.

    The program's inputs are the slots of `types`. Any other slot has its value in `leaves`, or else the model's own.
    """
    structures = []

    def run(prepare: Callable[[Any], Any], *arrays: Any) -> list[Any]:
        given = {**leaves, **dict(zip(types, arrays, strict=True))}
        state = [given.get(slot, entry.leaf) for slot, entry in target.entries.items() if not slot.required]
        untouched = {id(leaf) for leaf in state if is_array(leaf)}
        results: list[Any] = []

        def number(_: str, value: Any) -> int | None:
            # State that is handed back as it came, as Equinox does with batch statistics, is no output.
            if id(value) in untouched or is_random_key(value):
                return None
            results.append(value)
            return len(results) - 1

        output = target.forward(given, prepare=prepare)
        structures.append(as_plain(output, number, lambda node: is_array(node) or is_scalar(node), _entries_in))
        return results

    def traced(prepare: Callable[[Any], Any]) -> tuple[Program, Any]:
        with target.context():
            return jax.make_jaxpr(functools.partial(run, prepare))(*types.values()), structures[-1]

    try:
        try:
            # Python code can read a NumPy input, so it stays one if it can.
            return traced(lambda argument: argument)
        except jax.errors.TracerArrayConversionError:
            # NumPy cannot take a traced index, as in `tokens[order]`, though the model runs under `jax.jit`.
            return traced(_as_jax_array)
    except Exception as error:  # The model's own code may raise anything.
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        raise FluxImportError(f"the JAX model must run under jax.jit, and there it raised {cause}") from error


def _as_jax_array(argument: Any) -> Any:
    return jnp.asarray(argument) if isinstance(argument, np.ndarray) else argument


def _mesh_to_enter(target: Target, arrays: Sequence[jax.Array]) -> Any:
    """The mesh that the leaves are on, unless the model has one already. Its code may name the mesh's axes."""
    with target.context():
        has_mesh = mesh_of(None) is not None
    meshes = {array.sharding.mesh for array in arrays if isinstance(array.sharding, jax.sharding.NamedSharding)}
    # A linen model was inspected without a mesh, and under one Flax would apply its annotations differently.
    if has_mesh or len(meshes) != 1 or (target.example and is_linen(target.example.module, "Module")):
        return None
    return meshes.pop()


def _type_of(array: jax.Array, slot: Slot) -> jax.ShapeDtypeStruct:
    is_on_mesh = isinstance(array.sharding, jax.sharding.NamedSharding)
    dtype = jax.dtypes.canonicalize_dtype(slot.dtype)
    return jax.ShapeDtypeStruct(array.shape, dtype, sharding=array.sharding if is_on_mesh else None)


def _entries_in(node: Any) -> dict[Key, Any]:
    """What a container holds, where it may also be any class that is registered with JAX."""
    is_known = isinstance(node, Mapping | list | tuple) or (dataclasses.is_dataclass(node) and not callable(node))
    children = [] if is_known else jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {str(path[0]).strip(".[]'<>"): child for path, child in children if path} or entries_in(node)


def _on_host(array: Any) -> Any:
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(array, tiled=True)
    return np.asarray(array)
