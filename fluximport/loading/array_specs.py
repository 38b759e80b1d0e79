"""Settling the dtype and the sharding of each leaf of a result."""

import math
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from fluximport.checkpoint.precision import without_torch
from fluximport.errors import CheckpointError, Problem, RuleError, unsuited
from fluximport.loading.placement import place
from fluximport.meshes import mesh_of
from fluximport.rules.engine.matching import Leaf
from fluximport.rules.model import Slot
from fluximport.rules.values import Mismatch
from fluximport.tensors import is_floating

# An import by rules onto the default device needs nothing of `targets`, so that package loads on use.
if TYPE_CHECKING:
    from fluximport.targets import Target
    from fluximport.targets.shardings import Shardings

DTypeChoice = DTypeLike | Callable[[str], DTypeLike | None] | None


class ArraySpec(NamedTuple):
    """What one leaf of a result will be."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Sharding | None
    is_narrowed: bool
    """Whether JAX, without x64, narrows what would otherwise have 64 bits."""

    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, sharding=self.sharding)


@dataclass(frozen=True)
class PlanRow:
    """How one leaf of the result is made."""

    sources: tuple[str, ...]
    steps: tuple[str, ...]
    target: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Sharding | None
    inferred: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def floating_dtype(choice: Any) -> np.dtype[Any] | None:
    if choice is None:
        return None
    try:
        dtype: np.dtype[Any] = np.dtype(without_torch(choice))
        if is_floating(dtype):
            return dtype
    except TypeError:
        pass
    raise RuleError(f"dtype= casts floating leaves, so it must be a floating type such as bfloat16, not {choice!r}")


class SpecChooser:
    """Applies `dtype=` and `sharding=`, and notes in `problems` the leaves that they do not fit."""

    def __init__(self, target: "Target | None", dtype: DTypeChoice, sharding: Any) -> None:
        self.problems = [unsuited(None, target.problem)] if target and target.problem else []
        self._target = target
        self._jax_dtype = cache(_jax_dtype)
        self._shardings: Shardings | None = None
        if target is not None or sharding is not None or mesh_of(None) is not None:
            from fluximport.targets import shardings

            self._shardings = shardings.Shardings(sharding)
        self._by_path = dtype if callable(dtype) and not isinstance(dtype, type) else None
        self._for_all = None if self._by_path else floating_dtype(dtype)
        self._shared: dict[tuple[tuple[int, ...], np.dtype[Any], bool], ArraySpec] = {}

    def for_imported(self, leaves: Iterable[Leaf]) -> list[ArraySpec]:
        """The spec of each leaf that the rules make."""
        specs: list[ArraySpec] = []
        for leaf in leaves:
            tensor = leaf.value.tensor
            if tensor.problem is not None:
                raise CheckpointError(tensor.problem)
            # The scales of a quantized weight come right after its codes, and dtype= is for neither.
            codes = specs[-1] if leaf.codes_path else None
            may_cast = not leaf.is_codes and codes is None
            spec = self.choose(
                leaf.path,
                tensor.shape,
                tensor.dtype,
                leaf.slot,
                is_stacked=bool(leaf.positions),
                may_cast=may_cast,
                codes=codes,
            )
            specs.append(spec)
        return specs

    def for_kept(self, filled: Container[Slot | None]) -> dict[Slot, ArraySpec]:
        """The specs of the model's leaves that are not `filled`, and so keep their initial values."""
        kept = {}
        for slot in self._target.entries if self._target else ():
            if slot not in filled:
                # A table of constants, such as rotary frequencies, keeps the precision that the model gave it.
                kept[slot] = self.choose(slot.path, slot.shape, slot.dtype, slot, may_cast=slot.required)
        return kept

    def choose(
        self,
        path: str,
        shape: tuple[int, ...],
        stored: np.dtype[Any],
        slot: Slot | None,
        *,
        is_stacked: bool = False,
        may_cast: bool = True,
        codes: ArraySpec | None = None,
    ) -> ArraySpec:
        """The spec of one leaf, whose tensor has the dtype `stored`. `slot` is its place in the model, if any."""
        # Where no choice depends on the path, leaves that are alike share a spec. That matters for many small tensors.
        is_shared = slot is None and self._by_path is None and self._shardings is None
        if is_shared and (known := self._shared.get((shape, stored, may_cast))):
            return known

        wanted = self._wanted_dtype(path, stored, slot, may_cast)
        dtype, sharding = wanted, None
        try:
            dtype = self._jax_dtype(wanted)
            sharding = self._sharding(path, shape, dtype, slot, is_stacked, codes)
        except Mismatch as mismatch:
            self.problems.append(unsuited(path, str(mismatch)))
        spec = ArraySpec(shape, dtype, sharding, _is_narrowed(stored, wanted, dtype))

        if is_shared and not self.problems:
            self._shared[shape, stored, may_cast] = spec
        return spec

    def _wanted_dtype(self, path: str, stored: np.dtype[Any], slot: Slot | None, may_cast: bool) -> np.dtype[Any]:
        """What `dtype=` asks for, or else the model, or else the file."""
        wanted = stored if slot is None else slot.dtype
        if may_cast and is_floating(wanted):
            chosen = floating_dtype(self._by_path(path)) if self._by_path else self._for_all
            if chosen is not None:
                wanted = chosen
        loses_imaginary_part = stored.kind == "c" and wanted.kind != "c"
        loses_fraction = is_floating(stored) and wanted.kind in "biu"
        if loses_imaginary_part or loses_fraction:
            self.problems.append(Problem("dtype", target=path, facts={"stored": stored.name, "wanted": wanted.name}))
        return wanted

    def _sharding(
        self,
        path: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        slot: Slot | None,
        is_stacked: bool,
        codes: ArraySpec | None,
    ) -> Sharding | None:
        if self._shardings is None:
            return None
        like = None
        if self._target is not None and slot is not None:
            like, shape = self._target.entries[slot], slot.shape
        codes_sharding = codes.sharding if codes else None
        return self._shardings.choose(path, shape, dtype, like, is_stacked=is_stacked, codes=codes_sharding)


def _is_narrowed(stored: np.dtype[Any], wanted: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Whether a leaf has `dtype` only because JAX's 64-bit types are off."""
    if dtype != wanted:
        return True
    # A model that was built without them has 32-bit leaves already.
    return stored != dtype and stored.itemsize >= 8 and _jax_dtype(stored) == dtype


def _jax_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "biufc" and not jax.dtypes.issubdtype(dtype, np.number):
        raise Mismatch(f"JAX has no {dtype.name} arrays. Skip it, or convert it with fx.apply.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def abstract_leaf_problems(kept: Mapping[Slot, ArraySpec]) -> list[Problem]:
    return [Problem("abstract_leaf", target=slot.path) for slot in kept if not slot.has_initial]


def kept_values(target: "Target", kept: Mapping[Slot, ArraySpec]) -> dict[Slot, Any]:
    """The model's own values for these leaves, cast and placed like the imported ones."""
    from fluximport.targets.arrays import as_lazy
    from fluximport.targets.trees import is_random_key

    values = target.initial_values({slot: spec.sharding for slot, spec in kept.items()})
    for slot, spec in kept.items():
        value = values[slot]
        if not isinstance(value, jax.Array) and not slot.required:
            continue
        if not is_random_key(value) and np.result_type(getattr(value, "dtype", value)) != spec.dtype:
            value = place([(as_lazy(value).astype(spec.dtype, slot.path), spec.sharding)])[0]
        # A copy, so that donating the result to a training step leaves `like` whole.
        values[slot] = jax.device_put(value, spec.sharding, may_alias=value is not target.entries[slot].leaf)
    return values
