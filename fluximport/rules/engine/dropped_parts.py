"""Tensors that mean something only together, so that `unused=` may not part them."""

from collections.abc import Iterator, Sequence

from fluximport.errors import Problem
from fluximport.patterns import join, prefixes
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.matching import Leaf, Request
from fluximport.rules.layers.norm import STATISTICS
from fluximport.tensors import is_floating


def _imported(leaves: Sequence[Leaf]) -> dict[str, Leaf]:
    """For each of the file's tensors that reaches a leaf, one such leaf."""
    return {name: leaf for leaf in leaves for value in (leaf.value, *leaf.twins) for name in value.sources()}


def packed_weights(
    request: Request, state: StateDict, leaves: Sequence[Leaf], unused: Sequence[str]
) -> Iterator[Problem]:
    """Quantized weights, known from the file's config, that would be dropped or taken for dense ones."""
    if not unused or not (packed := request.packed()):
        return
    imported, dropped = _imported(leaves), {source for name in unused for source in state.entries[name].sources()}
    filled = {leaf.slot for leaf in leaves}
    for dense, names in packed.items():
        lost = [name for name in names if name in dropped and name not in imported]
        # A whole layer may go unused, but not one that the model has a place for.
        module = dense.rpartition(".")[0] if dense.endswith(".weight") else dense
        nodes = request.model.find(request.moves.follow(module).path) if request.model and lost else []
        is_awaited = any(slot not in filled for top in nodes for node in top.walk() for slot in node.slots)
        is_claimed = lost and any(rule.leaf_for(dense) for rule in request.layer_rules)
        if lost and (is_awaited or is_claimed or any(name in imported for name in names)):
            yield Problem("packed", dense, facts={"tensors": tuple(names)})


def lost_scales(state: StateDict, leaves: Sequence[Leaf], unused: Sequence[str]) -> Iterator[Problem]:
    """Unused tensors that may be the scales of imported 8-bit codes, whatever edits those went through."""
    eight_bit = {name for name, value in state.in_file.items() if value.tensor.dtype.itemsize == 1} if unused else set()
    imported = _imported(leaves) if eight_bit else {}
    codes = {name: state.in_file[name].tensor for name in imported if name in eight_bit}
    # A mask or an index is never a layer's weight, and has only what is named after it for a companion.
    weights = {
        name.rpartition(".")[0]: name
        for name, tensor in codes.items()
        if name.endswith("weight") or (tensor.ndim > 1 and tensor.dtype.kind not in "bu")
    }
    stems = {name.removesuffix("_blocks"): name for name, tensor in codes.items() if tensor.dtype.kind != "b"}
    layers = {name.rpartition(".")[0] for name in state.in_file if name.endswith(".weight")} if codes else set()
    for name in (source for entry in unused for source in state.entries[entry].sources() if codes):
        if name in imported or name.endswith("bias"):
            continue
        module = name.rpartition(".")[0]
        named_after = (stems.get(name[:at]) for at, char in enumerate(name) if char in "._")
        owner = next(filter(None, named_after), None) or weights.get(module)
        if owner is None and module not in layers and is_floating(state.in_file[name].tensor.dtype):
            # A quantizer is a module inside the layer, with no weight of its own.
            owner = weights.get(module.rpartition(".")[0]) if module else None
        if owner is not None:
            is_sure = owner.endswith("weight") or name.startswith(owner.removesuffix("_blocks"))
            facts = {"codes": owner, "dtype": codes[owner].dtype.name}
            if is_sure or is_floating(state.in_file[name].tensor.dtype):
                yield Problem("lost_scale", name, imported[owner].path, facts)


def lost_statistics(request: Request, state: StateDict, unused: Sequence[str]) -> Iterator[Problem]:
    """Running statistics that are unused, though the norm that they belong to is in the model."""
    names = [name for name in unused if name.rpartition(".")[2] in STATISTICS]
    left = set(unused)
    in_use = {prefix for name in state.entries if name not in left for prefix in prefixes(name)} if names else set()
    for name in names:
        module = name.rpartition(".")[0]
        is_affine = join(module, "weight") in state.entries
        is_known = request.model is not None and request.model.layer_at(request.moves.follow(module).path) is not None
        if is_known or (module if is_affine else module.rpartition(".")[0]) in in_use:
            yield Problem("lost_statistics", name, facts={"shape": state.entries[name].shape})
