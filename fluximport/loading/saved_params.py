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
from fluximport.meshes import mesh_of
from fluximport.rules.model import Slot
from fluximport.saving import structure
from fluximport.saving.saved import SavedParams, open_params
from fluximport.storage.sources import StorageOptions
from fluximport.targets import Target, target_of
from fluximport.targets.arrays import as_lazy
from fluximport.targets.trees import is_random_key
from fluximport.tensors import LazyTensor
from fluximport.text import listing

# Orbax reads whole arrays, so a load asks it for about this much at a time.
_BATCH_BYTES = 128 << 20
_MOST_NAMES_COMPARED = 2000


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
    """Load what `save_params` or `fluximport convert` wrote.

    It also reads what other programs wrote: an Orbax folder of arrays, or a safetensors file with `/` in its names.

    Args:
        path: A file, a folder or an fsspec URL. For an Orbax `CheckpointManager`, name the step, as in `run/1000`, or
            the item, as in `run/1000/params`.
        like: The model to fill, as for `import_torch_ckpt`. Leaves pair up by path, and their shapes are checked.
        dtype: The dtype of the floating leaves, or a function from a leaf's path to that.
        sharding: Where the leaves go, as for `import_torch_ckpt`.
        unused: What to do about saved arrays that `like` lacks: `"error"`, `"warn"` or `"ignore"`.
        missing: What to do about leaves of `like` that the file lacks: `"error"` or `"keep"`.
        storage_options: The options of the URL's file system.

    Returns:
        The model, filled. Without `like`, dicts, `FrozenDict`s, lists, tuples, Python numbers and random keys come
        back as they were, and any other container, such as an NNX module, comes back as a dict. A 64-bit array that
        JAX would narrow comes back as a NumPy array.

    Examples:
        >>> fx.save_params({"scale": np.ones(2, np.float32)}, "params.safetensors")
        >>> fx.load_params("params.safetensors", dtype="bfloat16")
        {'scale': Array([1, 1], dtype=bfloat16)}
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
            spec = chooser.choose(name, tensor.shape, tensor.dtype, None)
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
    """The model, with each leaf that has a saved array of the same path replaced by that."""
    slots = {slot.path: slot for slot in target.entries if slot.path in saved.tensors}
    numbers = [name for name in target.numbers if name in saved.tensors and not saved.tensors[name].shape]
    only_in_file = [name for name in saved.tensors if name not in slots and name not in numbers]
    only_in_model = [slot for slot in target.entries if slot.required and slot.path not in slots]
    if only_in_file and not slots:
        # As in an import, these options are for the odd path. With none in common, nothing would be loaded.
        unused, missing = "error", "error"

    wanted = _specs_of(slots, saved, chooser)
    kept = chooser.for_kept(set(slots.values()))
    _raise_problems(
        saved,
        chooser.problems,
        kept,
        only_in_file,
        only_in_model if missing == "error" else [],
        is_unused_allowed=unused != "error",
        shares_a_path=bool(slots),
    )
    if only_in_file and unused == "warn":
        warn(f"{saved.source} has {len(only_in_file)} unused arrays: {listing(only_in_file)}")

    values = kept_values(target, kept)
    for name, array in _read(saved, wanted).items():
        values[slots[name]] = _as_leaf(array, like=target.entries[slots[name]].leaf)
    return target.finish(target.tree(values, _read_numbers(saved, numbers)))


def _specs_of(slots: Mapping[str, Slot], saved: SavedParams, chooser: SpecChooser) -> dict[str, ArraySpec]:
    specs = {}
    for name, slot in slots.items():
        tensor = saved.tensors[name]
        if tensor.shape != slot.shape:
            chooser.problems.append(Problem("shape", name, name, {"shape": tensor.shape, "wanted": slot.shape}))
        specs[name] = chooser.choose(name, slot.shape, tensor.dtype, slot)
    return specs


def _raise_problems(
    saved: SavedParams,
    unfit: list[Problem],
    kept: Mapping[Slot, ArraySpec],
    only_in_file: list[str],
    only_in_model: list[Slot],
    *,
    is_unused_allowed: bool,
    shares_a_path: bool,
) -> None:
    if not only_in_model:
        unfit = unfit + abstract_leaf_problems(kept)
    spare = []
    if not is_unused_allowed:
        spare = [Problem("unused", name, facts={"shape": saved.tensors[name].shape}) for name in only_in_file]
    lacking = [Problem("missing", target=slot.path, facts={"shape": slot.shape}) for slot in only_in_model]
    if not (unfit or spare or lacking):
        return

    heading = f"Cannot load {saved.source}{'' if shares_a_path else ': none of its paths is in the model'}."
    if only_in_model:
        first = only_in_model[0].path
        for nearest in difflib.get_close_matches(first, only_in_file[:_MOST_NAMES_COMPARED], n=1):
            heading += f" The model's {first} is nearest to the file's {nearest}."
    sections = {
        "These do not fit:": lines(unfit),
        "Only in the file. Pass unused='ignore' to leave them:": lines(spare),
        "Only in the model. Pass missing='keep' to keep their values:": lines(lacking),
    }
    raise rule_error(heading, sections, [*unfit, *spare, *lacking])


def _as_leaf(array: jax.Array, like: Any) -> jax.Array:
    """A random key is saved as its raw data, and gets its generator back from the model."""
    if not is_random_key(like):
        return array
    key: jax.Array = jax.random.wrap_key_data(array, impl=_implementation(like))
    return key


def _read_numbers(saved: SavedParams, names: list[str]) -> dict[str, Any]:
    """The values of the model's fields that are Python numbers."""
    if not names:
        return {}
    return {name: as_lazy(value).read().item() for name, value in saved.fetch(dict.fromkeys(names)).items()}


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
