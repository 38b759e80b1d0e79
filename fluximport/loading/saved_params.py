"""`load_params`."""

import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax.sharding import Sharding

from fluximport.diagnostics.messages import error_of, lines, rule_error
from fluximport.errors import Problem, warn
from fluximport.loading.arguments import Missing, Unused, check_choices
from fluximport.loading.array_specs import ArraySpec, DTypeChoice, SpecChooser, abstract_leaf_problems, kept_values
from fluximport.loading.placement import place
from fluximport.saving import structure
from fluximport.saving.saved import SavedParams, open_params
from fluximport.storage.sources import StorageOptions
from fluximport.targets import Target, target_of
from fluximport.targets.arrays import as_lazy
from fluximport.targets.shardings import mesh_of
from fluximport.targets.trees import is_random_key
from fluximport.tensors import LazyTensor
from fluximport.text import listing

# Orbax reads whole arrays, so a load asks it for about this much at a time.
_BATCH_BYTES = 128 << 20


def load_params(
    path: str | os.PathLike[str],
    *,
    like: Any = None,
    dtype: DTypeChoice = None,
    sharding: Any = None,
    unused: Unused = "error",
    missing: Missing = "error",
    storage_options: StorageOptions = None,
) -> Any:
    """Load what `save_params` or `fluximport convert` wrote, or a step of an Orbax `CheckpointManager`.

    The options are those of `import_torch_ckpt`. Without `like`, dicts, lists and tuples come back as they were,
    and any other container, an NNX module included, comes back as a dict. With it, leaves pair up by path and
    their shapes are checked; `unused="ignore", missing="keep"` updates just the paths that both sides have.
    """
    check_choices(unused, missing)
    with open_params(path, storage_options) as saved:
        target = None if like is None else target_of(like, mesh_of(sharding))
        chooser = SpecChooser(target, dtype, sharding)
        if target is None:
            return _load_as_saved(saved, chooser, keep_wide=dtype is None)
        result = _load_into(target, saved, chooser, unused, missing)
    return target.fill(result) if target.fill else result


def _load_as_saved(saved: SavedParams, chooser: SpecChooser, *, keep_wide: bool) -> Any:
    records: dict[str, Any] = {}
    structure.unflatten(saved.structure, records.__setitem__)
    wanted = {}
    for name, record in records.items():
        tensor = saved.tensors[name]
        if record == "array":
            spec = chooser.settle(name, tensor.shape, tensor.dtype, None)
            # JAX would narrow a 64-bit array, so unless it is asked to, the array stays with NumPy.
            if not (spec.is_narrowed and spec.sharding is None and keep_wide):
                wanted[name] = spec
    if chooser.problems:
        raise error_of(f"Cannot load {saved.source}.", chooser.problems)
    arrays = _read(saved, wanted)
    on_host = saved.fetch(dict.fromkeys(records.keys() - wanted.keys())) if len(wanted) < len(records) else {}

    def leaf(name: str, record: Any) -> Any:
        if name in arrays:
            return arrays[name]
        values = as_lazy(on_host[name]).read()
        if isinstance(record, dict):
            return jax.random.wrap_key_data(jax.device_put(values), impl=record["random_key"])
        return values if record == "array" else values.item()

    return structure.unflatten(saved.structure, leaf)


def _load_into(target: Target, saved: SavedParams, chooser: SpecChooser, unused: Unused, missing: Missing) -> Any:
    slots = {slot.path: slot for slot in target.entries if slot.path in saved.tensors}
    numbers = {name: None for name in target.numbers if name in saved.tensors and not saved.tensors[name].shape}
    extra = [name for name in saved.tensors if name not in slots and name not in numbers]
    if extra and not slots:
        # As in an import, leniency is for the odd path. With none in common, nothing would be loaded.
        unused, missing = "error", "error"
    absent = {
        slot.path: slot.shape
        for slot in target.entries
        if slot.required and slot.path not in slots and missing == "error"
    }
    wanted = {}
    for name, slot in slots.items():
        tensor = saved.tensors[name]
        if tensor.shape != slot.shape:
            facts = {"shape": tensor.shape, "wanted": slot.shape}
            chooser.problems.append(Problem("shape", name, name, facts))
        wanted[name] = chooser.settle(name, slot.shape, tensor.dtype, slot)
    kept = chooser.settle_kept(set(slots.values()))
    unfit = chooser.problems + ([] if absent else abstract_leaf_problems(kept))
    spare = [Problem("unused", name, facts={"shape": saved.tensors[name].shape}) for name in extra if unused == "error"]
    lacking = [Problem("missing", target=path, facts={"shape": shape}) for path, shape in absent.items()]
    sections = {
        "These do not fit:": lines(unfit),
        "Only in the file. Pass unused='ignore' to leave them:": lines(spare),
        "Only in the model. Pass missing='keep' to keep their values:": lines(lacking),
    }
    if any(sections.values()):
        near = difflib.get_close_matches(first := next(iter(absent)), extra[:2000], 1) if absent else []
        hint = f" The model's {first} is nearest to the file's {near[0]}." if near else ""
        nothing = "" if slots else ": none of its paths is in the model"
        raise rule_error(f"Cannot load {saved.source}{nothing}.{hint}", sections, [*unfit, *spare, *lacking])
    if extra and unused == "warn":
        warn(f"{saved.source} has {len(extra)} unused arrays: {listing(extra)}")
    values = kept_values(target, kept)
    for name, array in _read(saved, wanted).items():
        own = target.entries[slots[name]].leaf
        values[slots[name]] = (
            jax.random.wrap_key_data(array, impl=_implementation(own)) if is_random_key(own) else array
        )
    fetched = saved.fetch(numbers) if numbers else {}
    return target.finish(target.tree(values, {name: as_lazy(value).read().item() for name, value in fetched.items()}))


def _implementation(key: Any) -> Any:
    """The generator behind a random key, which may be abstract."""
    found = []
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), key)
    return found[0]


def _read(saved: SavedParams, wanted: Mapping[str, ArraySpec]) -> dict[str, jax.Array]:
    arrays: dict[str, jax.Array] = {}
    batch, size = {}, 0
    for name, spec in wanted.items():
        batch[name] = spec
        # An array that Orbax puts straight on its devices is no extra copy.
        if not saved.is_lazy and (spec.sharding is None or spec.dtype != saved.tensors[name].dtype):
            size += saved.tensors[name].nbytes
        if size >= _BATCH_BYTES or len(arrays) + len(batch) == len(wanted):
            arrays |= _read_batch(saved, batch)
            batch, size = {}, 0
    return arrays


def _read_batch(saved: SavedParams, wanted: Mapping[str, ArraySpec]) -> dict[str, jax.Array]:
    fetched = saved.fetch({name: spec.sharding for name, spec in wanted.items()})
    ready = {n: a for n, a in fetched.items() if isinstance(a, jax.Array) and a.dtype == wanted[n].dtype}
    names = [name for name in wanted if name not in ready]

    def jobs() -> Iterator[tuple[LazyTensor, Sharding | None]]:
        for name in names:
            yield as_lazy(fetched.pop(name)).astype(wanted[name].dtype, name), wanted[name].sharding

    return ready | dict(zip(names, place(jobs()), strict=True))
