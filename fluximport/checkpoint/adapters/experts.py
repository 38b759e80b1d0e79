"""LoRA on the fused experts of a mixture, which PEFT lists under `target_parameters`.

The loaded model has one tensor for all experts, such as `mlp.experts.gate_up_proj [experts, rows, columns]`. PEFT
saves one pair of factors for it, under the name of the module alone:

    lora_A [experts * rank, in]     the experts one after the other
    lora_B [out, rank * experts]    the experts in turns

So the shapes must show which of the module's tensors a pair is for, and which way round. The base's file has either
that tensor, or a matrix for each part of each expert, such as `mlp.experts.3.up_proj.weight`.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fluximport.checkpoint.adapters.adapter import AdapterUpdate, ExpertFactors, FusedExperts
from fluximport.checkpoint.adapters.loaded_names import LoadedName
from fluximport.formats.reading import Refusal
from fluximport.tensors import LazyTensor
from fluximport.text import format_shape, listing

_TRANSPOSED = (1, 0)
# No module has more fused tensors than this, and every pairing of them is tried.
_MOST_TENSORS = 4


@dataclass(frozen=True)
class _Fused:
    """A tensor of the loaded model that holds all experts."""

    name: str
    shape: tuple[int, ...]
    parts: list[list[tuple[str, int]]]
    """For each expert, the file's tensors that hold its rows, each with their number."""


def expert_updates(
    experts: FusedExperts, base: Mapping[str, LazyTensor], loaded: Mapping[str, LoadedName]
) -> dict[str, list[AdapterUpdate]]:
    """For each of the file's tensors that changes, its update, or one for each expert if it holds them all."""
    by_module: dict[str, list[_Fused]] = {}
    for fused in _fused_tensors(base, loaded):
        by_module.setdefault(fused.name.rpartition(".")[0], []).append(fused)
    updates: dict[str, list[AdapterUpdate]] = {}
    for module, pairs in experts.factors.items():
        candidates = {f"{module}.{fused.name.rpartition('.')[2]}": fused for fused in _find_module(module, by_module)}
        targeted = {name: fused for name, fused in candidates.items() if experts.is_target(name)}
        names, is_transposed = _pair_up(module, pairs, targeted)
        for name, pair in zip(names, pairs, strict=True):
            fused = targeted[name]
            scale = experts.scale_of(name, pair.down.shape[0] // fused.shape[0])
            for stored, update in _split(pair, fused, scale, is_transposed):
                updates.setdefault(stored, []).append(update)
    return updates


def _fused_tensors(base: Mapping[str, LazyTensor], loaded: Mapping[str, LoadedName]) -> Iterator[_Fused]:
    """The loaded model's tensors that hold all experts, whether the file has them whole or one expert at a time."""
    stacked: dict[str, dict[tuple[int, int], str]] = {}
    for stored, (name, is_converted, expert) in loaded.items():
        if stored not in base or is_converted:
            continue
        shape = base[stored].shape
        if expert is not None and len(shape) == 2:
            stacked.setdefault(name, {})[expert] = stored
        elif len(shape) == 3 and all(shape):
            yield _Fused(name, shape, [[(stored, shape[1])] for _ in range(shape[0])])
    for name, by_place in stacked.items():
        if fused := _stack_of(name, by_place, base):
            yield fused


def _stack_of(name: str, by_place: Mapping[tuple[int, int], str], base: Mapping[str, LazyTensor]) -> _Fused | None:
    """The tensor that the file's matrices make on loading. It is None if an expert is missing or of another size."""
    parts: dict[int, list[tuple[str, int]]] = {}
    for (expert, _), stored in sorted(by_place.items()):
        parts.setdefault(expert, []).append((stored, base[stored].shape[0]))
    heights = {sum(rows for _, rows in of_expert) for of_expert in parts.values()}
    widths = {base[stored].shape[1] for stored in by_place.values()}
    if list(parts) != list(range(len(parts))) or len(heights) > 1 or len(widths) > 1:
        return None
    return _Fused(name, (len(parts), heights.pop(), widths.pop()), list(parts.values()))


def _find_module(module: str, by_module: Mapping[str, list[_Fused]]) -> list[_Fused]:
    """The base's module of this name, up to a prefix that only one of the two has."""
    if module in by_module:
        return by_module[module]
    found = [name for name in by_module if f".{name}".endswith(f".{module}") or module.endswith(f".{name}")]
    if len(found) != 1:
        raise Refusal(
            f"the base has no one module of experts for {module}. Open the folder that has the base's config.json, "
            "or pass the loaded model's state_dict() as the source."
        )
    return by_module[found[0]]


def _pair_up(module: str, pairs: list[ExpertFactors], tensors: Mapping[str, _Fused]) -> tuple[tuple[str, ...], bool]:
    """The tensor that each pair is for, and whether the module stores its experts as `[in, out]`."""
    ways = []
    if len(pairs) == len(tensors) and len(tensors) <= _MOST_TENSORS:
        for names, is_transposed in itertools.product(itertools.permutations(tensors), (False, True)):
            if all(_fits(pair, tensors[name], is_transposed) for pair, name in zip(pairs, names, strict=True)):
                ways.append((names, is_transposed))
    if len(ways) == 1:
        return ways[0]
    found = listing([f"{name} {format_shape(fused.shape)}" for name, fused in tensors.items()]) or "none"
    if not ways:
        raise Refusal(f"the factors of {module} do not fit its tensors under target_parameters, which are {found}")
    raise Refusal(f"the factors of {module} fit {found} in more than one way. Merge this adapter with PEFT.")


def _fits(pair: ExpertFactors, fused: _Fused, is_transposed: bool) -> bool:
    count, rows, columns = fused.shape
    outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
    return pair.down.shape[0] % count == 0 and pair.down.shape[1:] == (inputs,) and pair.up.shape[0] == outputs


def _split(
    pair: ExpertFactors, fused: _Fused, scale: float, is_transposed: bool
) -> Iterator[tuple[str, AdapterUpdate]]:
    """Cut one pair of factors into an update for each part of each expert, under the name of the stored tensor."""
    count = fused.shape[0]
    rank = pair.down.shape[0] // count
    # Each factor is read once, and not once for every expert.
    downs, ups = pair.down.whole(), pair.up.reshape(pair.up.shape[:2]).whole()
    for expert, parts in enumerate(fused.parts):
        down = downs.narrow(0, range(expert * rank, (expert + 1) * rank))
        up = ups.narrow(1, range(expert, count * rank, count))
        if is_transposed:
            down, up = up.transpose(_TRANSPOSED), down.transpose(_TRANSPOSED)
        start = 0
        for stored, rows in parts:
            yield stored, AdapterUpdate(pair.label, down, up.narrow(0, range(start, start + rows)), scale)
            start += rows
