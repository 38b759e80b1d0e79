"""Checks that `unused=` drops no tensor that an imported one depends on.

With `unused="ignore"`, a file's `fc.weight` in FP8 would be imported and its `fc.weight_scale` dropped, which gives a
wrong weight. The same holds for the parts of a packed weight, and for a norm's running statistics.
"""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from fluximport.errors import Problem
from fluximport.patterns import join, prefixes
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.matching import Leaf, Request
from fluximport.rules.layers.norm import STATISTICS
from fluximport.rules.model import Slot
from fluximport.tensors import LazyTensor, is_floating


def _imported(leaves: Sequence[Leaf]) -> dict[str, Leaf]:
    """For each of the file's tensors that reaches a leaf, one such leaf."""
    return {name: leaf for leaf in leaves for value in (leaf.value, *leaf.twins) for name in value.sources()}


def _sources(state: StateDict, entries: Iterable[str]) -> list[str]:
    """The names of the file's tensors that these entries are made from."""
    return [source for entry in entries for source in state.entries[entry].sources()]


def packed_weights(
    request: Request, state: StateDict, leaves: Sequence[Leaf], unused: Sequence[str]
) -> Iterator[Problem]:
    """Quantized weights, known from the file's config, that would be dropped or taken for dense ones."""
    if not unused or not (packed := request.packed()):
        return
    imported = _imported(leaves)
    dropped = set(_sources(state, unused)) - imported.keys()
    filled = {leaf.slot for leaf in leaves}
    for dense, names in packed.items():
        if dropped.isdisjoint(names):
            continue
        # A whole layer may go unused, but not one that is wanted.
        if any(name in imported for name in names) or _is_wanted(request, dense, filled):
            yield Problem("packed", dense, facts={"tensors": tuple(names)})


def _is_wanted(request: Request, weight: str, filled: Container[Slot | None]) -> bool:
    """Whether a rule would claim the weight, or the model has a leaf in its module that nothing fills."""
    if any(rule.leaf_for(weight) for rule in request.layer_rules):
        return True
    if request.model is None:
        return False
    nodes = request.model.find(request.moves.follow(weight.removesuffix(".weight")).path)
    return any(slot not in filled for top in nodes for node in top.walk() for slot in node.slots)


def lost_scales(state: StateDict, leaves: Sequence[Leaf], unused: Sequence[str]) -> Iterator[Problem]:
    """Unused tensors that may be the scales of imported 8-bit codes, whatever edits those went through."""
    if not unused:
        return
    eight_bit = {name: value.tensor for name, value in state.in_file.items() if value.tensor.dtype.itemsize == 1}
    if not eight_bit:
        return
    imported = _imported(leaves)
    codes = {name: eight_bit[name] for name in imported if name in eight_bit}
    finder = _CodesFinder(codes, state.in_file)
    for name in _sources(state, unused):
        if name in imported or name.endswith("bias"):
            continue
        if owner := finder.scaled_by(name, is_floating(state.in_file[name].tensor.dtype)):
            yield Problem("lost_scale", name, imported[owner].path, {"codes": owner, "dtype": codes[owner].dtype.name})


class _CodesFinder:
    """Finds, by their names, the 8-bit codes that another tensor may be the scale of."""

    def __init__(self, codes: Mapping[str, LazyTensor], names_in_file: Iterable[str]) -> None:
        self._by_stem = {_stem(name): name for name, tensor in codes.items() if tensor.dtype.kind != "b"}
        self._by_module = {_module(name): name for name, tensor in codes.items() if _may_be_weight(name, tensor)}
        self._layers = {_module(name) for name in names_in_file if name.endswith(".weight")}

    def scaled_by(self, name: str, is_float: bool) -> str | None:
        # `fc.weight_scale` and `fc.weight.absmax` are named after `fc.weight`.
        for at, char in enumerate(name):
            if char in "._" and name[:at] in self._by_stem:
                return self._by_stem[name[:at]]
        module = _module(name)
        codes = self._by_module.get(module)
        if codes is not None:
            is_sure = codes.endswith("weight") or name.startswith(_stem(codes))
            return codes if is_sure or is_float else None
        # A quantizer is a module inside the layer, with no weight of its own.
        is_in_quantizer = is_float and module != "" and module not in self._layers
        return self._by_module.get(_module(module)) if is_in_quantizer else None


def _may_be_weight(name: str, codes: LazyTensor) -> bool:
    """False for a mask or an index, whose only scale would be one that is named after it."""
    return name.endswith("weight") or (codes.ndim > 1 and codes.dtype.kind not in "bu")


def _stem(codes: str) -> str:
    """What the name of a scale starts with. MXFP4 keeps `w_blocks` beside `w_scales`."""
    return codes.removesuffix("_blocks")


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def lost_statistics(request: Request, state: StateDict, unused: Sequence[str]) -> Iterator[Problem]:
    """Running statistics that are unused, though the norm that they belong to is in the model."""
    names = [name for name in unused if name.rpartition(".")[2] in STATISTICS]
    if not names:
        return
    in_use = {prefix for name in state.entries.keys() - set(unused) for prefix in prefixes(name)}
    for name in names:
        norm = _module(name)
        is_known = request.model is not None and request.model.layer_at(request.moves.follow(norm).path) is not None
        # A norm with no weight of its own counts as in use if the module around it is.
        witness = norm if join(norm, "weight") in state.entries else _module(norm)
        if is_known or witness in in_use:
            yield Problem("lost_statistics", name, facts={"shape": state.entries[name].shape})
