"""The rules that claim tensors: a layer's own rule where one says the same, and otherwise steps.

    weight [out, in] -> kernel, transposed, and bias -> bias      fx.linear("fc")
    the same, with the weight also scaled                         fx.layer("fc", {"weight": ("kernel", [...]), ...})
    one tensor by itself                                          fx.param("fc.weight", [...])
    four projections that fill Flax's attention layer             fx.attention("attn", qkv=[...])

The choice only has to be likely: `rule_file.best_draft` checks that the rules give the weights which were found.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fluximport.dataflow.factors import size_of
from fluximport.discovery.recipes import Piece
from fluximport.discovery.writing.edits import layer_and_kind
from fluximport.discovery.writing.entries import LeafEntry
from fluximport.discovery.writing.lines import Line, NameAt
from fluximport.discovery.writing.notation import Notation
from fluximport.patterns import join, shared_start
from fluximport.rules.layers import equinox
from fluximport.rules.layers.attention import PROJECTIONS
from fluximport.rules.layers.norm import STATISTICS
from fluximport.rules.model import Model

# The module, the layer's number and the direction, in a name such as `rnn.weight_ih_l0_reverse`.
_RECURRENT = re.compile(r"(?:(.*)\.)?(?:weight|bias)_[ih]h(?:_l(\d+))?(_reverse)?", re.DOTALL)
# The submodules of Flax's recurrent cells: `ir`, `hn` and the like.
_GATE = re.compile(r"[ih][ifgorzn]|if_|dense_[ih]")
# The names of `torch.nn.MultiheadAttention` go without saying.
_ATTENTION_DEFAULTS = (("qkv", "in_proj"), ("out", "out_proj"))
_RULE_BY_GATE_COUNT = {4: "lstm", 3: "gru"}
_RULE_BY_EQUINOX_LAYER: Mapping[type, str] = {
    equinox.EquinoxLinear: "linear",
    equinox.EquinoxConv: "conv",
    equinox.EquinoxConvTranspose: "conv_transpose",
    equinox.EquinoxEmbedding: "embedding",
    equinox.EquinoxNorm: "norm",
    equinox.EquinoxRMSNorm: "norm",
}


class ClaimLine(NamedTuple):
    """A rule, with the entries that it stands for."""

    line: Line
    entries: Sequence[LeafEntry]


def _line(function: str, name: str, to: str, /, *arguments: Any, comment: str = "", **options: Any) -> Line:
    given = {key: value for key, value in options.items() if value is not None}
    return Line(function, (name, to), (NameAt(0), *arguments), {"to": NameAt(1), **given}, comment)


# Rules that fill several of the model's layers at once.


def whole_layers(entries: Sequence[LeafEntry]) -> Iterator[ClaimLine]:
    """The attention and recurrent layers. Their rules cut fused tensors by themselves, so they need no edits."""
    attentions: dict[str, list[LeafEntry]] = {}
    recurrents: dict[str, list[LeafEntry]] = {}
    for entry in entries:
        if found := _RECURRENT.fullmatch(entry.first_tensor):
            recurrents.setdefault(found[1] or "", []).append(entry)
        elif len(entry.path) > 1 and entry.path[-2] in PROJECTIONS and entry.path[-1] in ("kernel", "bias"):
            attentions.setdefault(".".join(entry.path[:-2]), []).append(entry)
    for to, members in attentions.items():
        if line := _attention(to, members):
            yield ClaimLine(line, members)
    for module, members in recurrents.items():
        if line := _recurrent(module, members):
            yield ClaimLine(line, members)


def _attention(to: str, entries: Sequence[LeafEntry]) -> Line | None:
    kernels = _kernels_by_head(entries)
    if not kernels:
        return None
    in_out = kernels[0].notation.layout.in_out
    pieces = [next(kernel.source.pieces()) for kernel in kernels]
    is_fused = _are_thirds(pieces[:3], axis=int(in_out))
    whole_tensors = pieces[3:] if is_fused else pieces
    layers = [layer_and_kind(piece.name)[0] for piece in pieces]
    if any(piece.cuts for piece in whole_tensors) or not _are_layers_with_their_biases(layers, entries):
        return None

    module = ".".join(shared_start(layer.split(".") for layer in layers))
    query, key, value, out = (layer.removeprefix(module).removeprefix(".") for layer in layers)
    if "" in (query, key, value, out):
        return None
    options = {"qkv": query if is_fused else [query, key, value], "out": out, "stored": _stored(in_out)}
    stated: dict[str, Any] = {name: text for name, text in options.items() if (name, text) not in _ATTENTION_DEFAULTS}
    return _line("attention", module, to, **stated)


def _kernels_by_head(entries: Sequence[LeafEntry]) -> list[LeafEntry]:
    """The kernels of the four projections in order, if the entries do no more than give the heads an axis."""
    by_name = {entry.path[-2]: entry for entry in entries if entry.path[-1] == "kernel"}
    if len(by_name) != len(PROJECTIONS) or not all(map(_is_only_cut_and_rearranged, entries)):
        return []
    kernels = [by_name[projection] for projection in PROJECTIONS]
    if kernels[0].notation.layout.in_out:
        patterns = ["i (n h) -> i n h"] * 3 + ["(n h) o -> n h o"]
    else:
        patterns = ["(n h) i -> i n h"] * 3 + ["o (n h) -> n h o"]
    return kernels if [kernel.notation.pattern() for kernel in kernels] == patterns else []


def _is_only_cut_and_rearranged(entry: LeafEntry) -> bool:
    source = entry.source
    return isinstance(source, Piece) and not (source.reindex or source.padding) and entry.notation.only_rearranges


def _are_thirds(pieces: Sequence[Piece], axis: int) -> bool:
    """Whether the pieces are the three parts of one tensor along this axis, in order."""
    for number, piece in enumerate(pieces):
        cuts = [(cut.axis, cut.groups, len(cut.sizes), index) for cut, index in piece.cuts]
        if piece.name != pieces[0].name or cuts != [(axis, 1, 3, number)]:
            return False
    return True


def _are_layers_with_their_biases(layers: Sequence[str], entries: Sequence[LeafEntry]) -> bool:
    """Whether each kernel comes from a layer's `weight`, and each bias from the same layer as its kernel."""
    for entry in entries:
        layer, kind = layer_and_kind(entry.first_tensor)
        is_right = kind == ".weight" if entry.path[-1] == "kernel" else entry.follows and layer in layers
        if not is_right:
            return False
    return True


def _recurrent(module: str, entries: Sequence[LeafEntry]) -> Line | None:
    cells: dict[tuple[str, str], str] = {}
    for entry in entries:
        found = _RECURRENT.fullmatch(entry.first_tensor)
        if found is None or len(entry.path) < 2 or not _GATE.fullmatch(entry.path[-2]):
            return None
        layer_and_direction = (found[2] or "0", "backward" if found[3] else "forward")
        cell = ".".join(entry.path[:-2])
        if cells.setdefault(layer_and_direction, cell) != cell:
            return None
    function, to = _RULE_BY_GATE_COUNT.get(_gate_count(entries)), _template_of_cells(cells)
    return None if function is None or to is None else _line(function, module, to)


def _gate_count(entries: Sequence[LeafEntry]) -> int:
    """PyTorch's `weight_hh` is a square matrix for each gate."""
    for entry in entries:
        for piece in entry.source.pieces():
            if "weight_hh" in piece.name:
                return piece.whole[0] // piece.whole[1]
    return 0


def _template_of_cells(cells: Mapping[tuple[str, str], str]) -> str | None:
    """A target with `{layer}` and `{direction}` that gives the path of the cell for each layer and direction."""
    first = cells.get(("0", "forward"))
    if first is None:
        return None
    layered = [f"{first[: zero.start()]}{{layer}}{first[zero.end() :]}" for zero in re.finditer("0", first)]
    for template in (first, *layered):
        for to in (template, template.replace("forward", "{direction}")):
            if cells == {key: to.replace("{layer}", key[0]).replace("{direction}", key[1]) for key in cells}:
                return to
    return None


# Rules for one module.


def claim_lines(entries: Sequence[LeafEntry], model: Model, *, is_idiomatic: bool) -> Iterator[ClaimLine]:
    """The rules for entries that have their edited names. Unless `is_idiomatic`, they spell out every step."""
    modules: dict[tuple[str, str], dict[str, LeafEntry]] = {}
    for entry in entries:
        module, _, tensor = entry.name.rpartition(".")
        modules.setdefault((module, entry.parent), {})[tensor] = entry
    for (module, to), tensors in modules.items():
        line = None
        if is_idiomatic:
            line = _equinox_rule(module, to, tensors, model) or _flax_rule(module, to, tensors)
        line = line or _rule_with_steps(module, to, tensors)
        if line:
            yield ClaimLine(line, list(tensors.values()))
        else:
            yield from (ClaimLine(_param_rule(entry), [entry]) for entry in tensors.values())


def _param_rule(entry: LeafEntry) -> Line:
    steps = entry.notation.steps()
    arguments = [steps] if steps else []
    return _line("param", entry.name, join(entry.parent, entry.path[-1]), *arguments, comment=entry.notation.comment())


def _rule_with_steps(module: str, to: str, tensors: Mapping[str, LeafEntry]) -> Line | None:
    """One `fx.layer` for a module with several of the usual tensors."""
    if len(tensors) < 2 or not set(tensors) <= {"weight", "bias", *STATISTICS}:
        return None
    leaves, comment = {}, ""
    for tensor, entry in tensors.items():
        steps = entry.notation.steps()
        leaves[tensor] = (entry.path[-1], steps) if steps else entry.path[-1]
        comment = comment or entry.notation.comment()
    return _line("layer", module, to, leaves, comment=comment)


def _equinox_rule(module: str, to: str, tensors: Mapping[str, LeafEntry], model: Model) -> Line | None:
    """A layer's rule fills Equinox's layer in that layer's own layout, which is mostly PyTorch's."""
    function = _RULE_BY_EQUINOX_LAYER.get(type(model.layer_at(to)))
    has_same_names = all(entry.path[-1] == tensor for tensor, entry in tensors.items())
    if function is None or "weight" not in tensors or not has_same_names:
        return None
    weight = tensors["weight"].notation
    if function == "conv_transpose":
        fits = weight.layout.in_out and bool(weight.layout.flipped) and not weight.layout.segments
    else:
        is_in_order = all(entry.notation.keeps_order and entry.notation.only_rearranges for entry in tensors.values())
        fits = is_in_order and weight.is_copy and not weight.layout.in_out
    return _line(function, module, to) if fits else None


def _flax_rule(module: str, to: str, tensors: Mapping[str, LeafEntry]) -> Line | None:
    leaves = {tensor: entry.path[-1] for tensor, entry in tensors.items()}
    are_copies = all(entry.notation.is_copy for entry in tensors.values())
    if are_copies and leaves in (STATISTICS, STATISTICS | {"weight": "scale", "bias": "bias"}):
        return _line("batch_norm", module, to)
    if are_copies and leaves == {"weight": "embedding"}:
        return _line("embedding", module, to)
    if set(tensors) not in ({"weight"}, {"weight", "bias"}):
        return None

    weight, bias = tensors["weight"].notation, tensors.get("bias")
    if weight.rank == 1 and are_copies:
        return _line("norm", module, to, leaf=_leaf_option(leaves, "scale"))
    leaf = _leaf_option(leaves, "kernel")
    if weight.rank == 2:
        return _linear_rule(module, to, weight, bias, leaf)
    has_plain_bias = bias is None or bias.notation.is_copy
    return _convolution_rule(module, to, weight) if weight.rank > 2 and leaf is None and has_plain_bias else None


def _convolution_rule(module: str, to: str, kernel: Notation) -> Line | None:
    product, layout = kernel.weight.product, kernel.layout
    if product is None or layout.scale or layout.segments:
        return None
    if not product.window:
        return _line("patch_embed", module, to) if _is_dense_on_patches(kernel) else None

    window = tuple(range(2, kernel.rank))
    if kernel.only_rearranges and kernel.permutation == (*window, 1, 0):
        if layout.in_out:
            return _line("conv_transpose", module, to, transpose_kernel=True)
        return _line("conv", module, to)
    # A window of one element is its own mirror image.
    is_flipped = bool(layout.flipped) or max(kernel.source.shape[2:]) == 1
    if is_flipped and kernel.permutation == (*window, 0, 1) and layout.in_out and product.groups == 1:
        return _line("conv_transpose", module, to, transpose_kernel=False)
    return None


def _is_dense_on_patches(kernel: Notation) -> bool:
    """Whether the leaf's inputs are the window in its own order, with the channels innermost."""
    strides = [group[0].stride for group in kernel.before[1:] if group and group[0].size > 1]
    is_channels_last = strides == sorted(strides, key=lambda stride: (stride > 1, -stride))
    return kernel.only_rearranges and is_channels_last and kernel.shape[1:] == kernel.source.shape[:1]


def _linear_rule(
    module: str, to: str, kernel: Notation, bias: LeafEntry | None, leaf: str | tuple[str, str] | None
) -> Line | None:
    is_matrix = kernel.weight.product is not None or kernel.permutation == (1, 0)
    if not is_matrix or not kernel.only_rearranges or (bias is not None and not _follows_outputs(bias, kernel)):
        return None
    in_out = kernel.layout.in_out
    is_plain = kernel.permutation == ((0, 1) if in_out else (1, 0))
    layout = {} if is_plain else {"layout": kernel.pattern(), **kernel.sizes()}
    return _line("linear", module, to, comment=kernel.comment(), stored=_stored(in_out), leaf=leaf, **layout)


def _follows_outputs(bias: LeafEntry, kernel: Notation) -> bool:
    """Whether the bias has the shape and the order of the kernel's outputs, which is what `fx.linear` gives it."""
    outputs = set(kernel.before[1 if kernel.layout.in_out else 0])
    shape = tuple(size_of(outputs & set(group)) for group in kernel.after if not outputs.isdisjoint(group))
    is_in_order = bias.follows or bias.notation.is_copy
    return bias.notation.only_rearranges and bias.notation.shape == shape and is_in_order


def _stored(in_out: bool) -> str | None:
    return "in_out" if in_out else None


def _leaf_option(leaves: Mapping[str, str], usual: str) -> str | tuple[str, str] | None:
    """The value for `leaf=`, or None where the leaves have Flax's names."""
    if leaves.get("bias", "bias") != "bias":
        return leaves["weight"], leaves["bias"]
    return None if leaves["weight"] == usual else leaves["weight"]
