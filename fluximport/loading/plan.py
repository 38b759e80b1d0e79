"""A settled import, ready to be shown or run."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax

from fluximport.checkpoint import Checkpoint, files_of
from fluximport.collector import collector_paused
from fluximport.diagnostics.messages import check_agreement
from fluximport.loading.array_specs import ArraySpec, PlanRow, kept_values
from fluximport.loading.placement import cost, local_bytes, place
from fluximport.nesting import nest
from fluximport.progress import byte_progress
from fluximport.rules.engine.matching import Leaf, Matching
from fluximport.rules.model import Slot
from fluximport.storage.sources import StorageOptions
from fluximport.tensors import LazyTensor
from fluximport.text import listing

# Showing a plan, saving it and filling a model each need modules that a plain import does not, so they load on use.
if TYPE_CHECKING:
    from rich.console import RenderableType

    from fluximport.targets import Target

_SMALL_IMPORT_BYTES = 128 << 20


class Plan:
    """What an import will do, made by `plan_import`. Print it to see a table.

    It keeps the checkpoint open until it is dropped, or until the end of a `with` block.

    Attributes:
        unused: The names of the tensors that reach no leaf.
        missing: The paths of the model's weights that no tensor reaches, and that no `fresh` rule names.
        unmatched_rules: The rules that matched nothing.
        problems: Those three as data, like the `problems` of a `RuleError`.

    Examples:
        >>> state_dict = {"fc.weight": np.ones((2, 3), np.float32), "step": np.zeros((), np.int32)}
        >>> with fx.plan_import(state_dict, [fx.linear("fc")], unused="ignore") as plan:
        ...     plan.unused, plan.abstract["params"]["fc"]["kernel"].shape
        (['step'], (3, 2))
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        matching: Matching,
        target: "Target | None",
        imported: Sequence[ArraySpec],
        kept: Mapping[Slot, ArraySpec],
        progress: bool | None,
        max_host_bytes: int,
        fill: Callable[[Any], Any] | None = None,
    ) -> None:
        self._fill = fill
        self._checkpoint = checkpoint
        self._matching = matching
        self._target = target
        self._imported = list(zip(matching.leaves, imported, strict=True))
        self._kept = kept
        self._progress = progress
        self._max_host_bytes = max_host_bytes
        self.unused = list(matching.unused)
        self.missing = [slot.path for slot in matching.missing]
        self.unmatched_rules = list(matching.unmatched_rules)
        self.problems = list(matching.problems)

    @cached_property
    def rows(self) -> list[PlanRow]:
        """One row for each imported leaf, with `sources`, `steps`, `target`, `shape`, `dtype` and `inferred`."""
        return [_row(leaf, spec) for leaf, spec in self._imported]

    @cached_property
    def abstract(self) -> Any:
        """The result, with a `jax.ShapeDtypeStruct` in place of each array."""
        from fluximport.targets.trees import is_random_key

        kept = {slot: spec.abstract() for slot, spec in self._kept.items()}
        for slot, entry in self._target.entries.items() if self._target else ():
            if is_random_key(entry.leaf):
                kept[slot] = jax.ShapeDtypeStruct(entry.leaf.shape, entry.leaf.dtype)
        return self._result([spec.abstract() for _, spec in self._imported], kept)

    def load(self) -> Any:
        """Read the tensors, and give the result of the import."""
        with collector_paused() if self._is_small else nullcontext():
            jobs = zip(self._tensors(), [spec.sharding for _, spec in self._imported], strict=True)
            with byte_progress("Importing", self._local_bytes, self._progress) as advance:
                arrays = place(jobs, max_host_bytes=self._max_host_bytes, advance=advance)
            return self._delivered(arrays)

    def _trace(self, *, is_sharding_given: bool) -> Any:
        """As `load`, for tensors that are traced JAX arrays."""
        from fluximport.loading.on_device import traced_leaves

        arrays = traced_leaves(self._matching, [spec for _, spec in self._imported], is_sharding_given)
        return self._delivered(arrays)

    def save(self, path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> None:
        """Write what `save_params(plan.load(), path)` would, one leaf at a time, never holding the model.

        Args:
            path: A `.safetensors` file or an Orbax folder, as for `save_params`.
            storage_options: The options of the file system, if `path` is an fsspec URL.
        """
        from fluximport.saving import save_params
        from fluximport.storage.output import resolve_output

        output = resolve_output(path, storage_options).protecting(files_of(self._checkpoint))
        save_params(self._tree(self._tensors(), self._kept_values()), output, progress=self._progress)

    def host_cost(self, devices: Iterable[jax.Device] | None = None) -> tuple[int, int]:
        """Compute from the headers what loading would cost one host. Nothing is read.

        Args:
            devices: The devices of that host. By default, those of this process.

        Returns:
            The bytes that the host would read, and a bound on the bytes that it would hold on their way to the devices.
        """
        jobs = [(_cast(leaf, spec), spec.sharding) for leaf, spec in self._imported]
        return cost(jobs, set(jax.local_devices() if devices is None else devices), self._max_host_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._checkpoint.close()

    def __rich__(self) -> "RenderableType":
        from fluximport.diagnostics.messages import unmatched_lines
        from fluximport.loading.table import plan_display

        notes = {
            "Unused": self.unused,
            "Kept from the model": [slot.path for slot in self._kept if slot.places],
        }
        unmatched = [f"Matched nothing: {line}" for line in unmatched_lines(self._matching)]
        return plan_display(self.rows, notes, [*unmatched, *(f"The file: {text}" for text in self._checkpoint.remarks)])

    def __str__(self) -> str:
        from fluximport.loading.table import plain_text

        return plain_text(self)

    __repr__ = __str__

    @property
    def _is_small(self) -> bool:
        """A small import is mostly the making of objects. In a large one, garbage could hold on to buffers."""
        return self._local_bytes < _SMALL_IMPORT_BYTES

    @cached_property
    def _local_bytes(self) -> int:
        counts = Counter([spec for _, spec in self._imported])
        return sum(count * local_bytes(out.shape, out.dtype.itemsize, out.sharding) for out, count in counts.items())

    def _tensors(self) -> list[LazyTensor]:
        check_agreement(self._matching.must_agree)
        return [_cast(leaf, spec) for leaf, spec in self._imported]

    def _kept_values(self) -> dict[Slot, Any]:
        return kept_values(self._target, self._kept) if self._target else {}

    def _tree(self, imported: Sequence[Any], kept: Mapping[Slot, Any]) -> Any:
        pairs = zip(self._matching.leaves, imported, strict=True)
        if self._target is None:
            return {"params": {}} | nest((leaf.keys, value) for leaf, value in pairs)
        return self._target.tree({**kept, **{leaf.slot: value for leaf, value in pairs if leaf.slot}})

    def _result(self, imported: Sequence[Any], kept: Mapping[Slot, Any]) -> Any:
        tree = self._tree(imported, kept)
        return self._target.finish(tree) if self._target else tree

    def _delivered(self, imported: Sequence[Any]) -> Any:
        """The result as the user gets it, which for Keras is their own model, filled."""
        result = self._result(imported, self._kept_values())
        return self._fill(result) if self._fill else result


def _cast(leaf: Leaf, spec: ArraySpec) -> LazyTensor:
    tensor = leaf.value.tensor
    if tensor.dtype == spec.dtype:
        return tensor
    return tensor.astype(spec.dtype, f"{leaf.path} (from {listing(leaf.value.sources(), 2)})")


def _row(leaf: Leaf, spec: ArraySpec) -> PlanRow:
    steps = [operation.summary() for operation in leaf.value.operations()]
    stored = leaf.value.tensor.dtype
    if spec.is_narrowed:
        steps.append(f"narrowed from {stored.name} (JAX has 64-bit types off)")
    elif stored != spec.dtype:
        steps.append(f"cast from {stored.name}")
    sources = tuple(leaf.value.sources())
    return PlanRow(sources, tuple(steps), leaf.path, spec.shape, spec.dtype, spec.sharding, leaf.inferred)
