"""The rules that claim tensors: a layer's own rule where one says the same, and otherwise steps.

A [out, in] weight that fills the leaf `kernel` transposed, with its bias beside it, is `fx.linear("fc")`. If the weight
is also scaled, no layer's rule says so, and it is `fx.layer("fc", {"weight": ("kernel", [...]), "bias": "bias"})`.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fluximport.dataflow.factors import size_of
from fluximport.discovery.links import shared_start
from fluximport.discovery.recipes import Piece, names_in
from fluximport.discovery.writing.edits import layer_and_kind
from fluximport.discovery.writing.entries import Entry
from fluximport.discovery.writing.lines import Line, Name
from fluximport.discovery.writing.notation import Notation
from fluximport.patterns import join
from fluximport.rules.layers import equinox
from fluximport.rules.layers.attention import PROJECTIONS
from fluximport.rules.layers.norm import STATISTICS
from fluximport.rules.model import Model

_RECURRENT = re.compile(r"(?:(.*)\.)?(?:weight|bias)_[ih]h(?:_l(\d+))?(_reverse)?", re.DOTALL)
_EQUINOX: dict[type, str] = {
    equinox.EquinoxLinear: "linear",
    equinox.EquinoxConv: "conv",
    equinox.EquinoxConvTranspose: "conv_transpose",
    equinox.EquinoxEmbedding: "embedding",
    equinox.EquinoxNorm: "norm",
    equinox.EquinoxRMSNorm: "norm",
}
_GATES = {
    "ii",
    "if",
    "if_",
    "ig",
    "io",
    "hi",
    "hf",
    "hg",
    "ho",
    "ir",
    "iz",
    "in",
    "hr",
    "hz",
    "hn",
    "dense_i",
    "dense_h",
}


def _line(function: str, name: str, to: str, *arguments: Any, comment: str = "", **options: Any) -> Line:
    shown = {"to": Name(1)} | {key: value for key, value in options.items() if value is not None}
    return Line(function, (name, to), (Name(0), *arguments), tuple(shown.items()), comment)


def whole_layers(entries: Sequence[Entry]) -> Iterator[tuple[Line, list[Entry]]]:
    """The rules that fill several of the model's layers at once, each with the entries that it stands for."""
    attentions: dict[str, list[Entry]] = {}
    recurrent: dict[str, list[Entry]] = {}
    for entry in entries:
        if found := _RECURRENT.fullmatch(names_in(entry.source)[0]):
            recurrent.setdefault(found[1] or "", []).append(entry)
        elif entry.path[-2:-1] and entry.path[-2] in PROJECTIONS and entry.path[-1] in ("kernel", "bias"):
            attentions.setdefault(".".join(entry.path[:-2]), []).append(entry)
    for groups, rule in ((attentions, _attention), (recurrent, _recurrent)):
        yield from ((line, members) for key, members in groups.items() if (line := rule(key, members)))


def _attention(to: str, entries: list[Entry]) -> Line | None:
    kernels = {entry.path[-2]: entry for entry in entries if entry.path[-1] == "kernel"}
    if len(kernels) != 4 or not all(map(_is_plain_projection, entries)):
        return None
    ordered = [kernels[projection] for projection in PROJECTIONS]
    in_out = ordered[0].notation.layout.in_out
    inward, outward = ("i (n h) -> i n h", "(n h) o -> n h o") if in_out else ("(n h) i -> i n h", "o (n h) -> n h o")
    if [entry.notation.pattern() for entry in ordered] != [inward, inward, inward, outward]:
        return None

    pieces = [next(entry.source.pieces()) for entry in ordered]
    layers, kinds = zip(*(layer_and_kind(piece.name) for piece in pieces), strict=True)
    is_fused = _are_thirds(pieces[:3], axis=int(in_out))
    is_cut_otherwise = bool(pieces[3].cuts) or (not is_fused and any(piece.cuts for piece in pieces))
    if set(kinds) != {".weight"} or is_cut_otherwise:
        return None
    for bias in (entry for entry in entries if entry not in ordered):
        if not bias.follows or layer_and_kind(names_in(bias.source)[0])[0] not in layers:
            return None

    module = ".".join(shared_start(layer.split(".") for layer in layers))
    within = [layer.removeprefix(module).removeprefix(".") for layer in layers]
    if not all(within):
        return None
    # The names of `torch.nn.MultiheadAttention` go without saying.
    qkv: str | list[str] | None = within[:3]
    if is_fused:
        qkv = None if within[0] == "in_proj" else within[0]
    out = None if within[3] == "out_proj" else within[3]
    return _line("attention", module, to, qkv=qkv, out=out, stored="in_out" if in_out else None)


def _are_thirds(pieces: Sequence[Piece], axis: int) -> bool:
    """Whether the pieces are the three parts of one tensor along this axis, in order."""
    for number, piece in enumerate(pieces):
        cuts = [(cut.axis, cut.groups, len(cut.sizes), index) for cut, index in piece.cuts]
        if piece.name != pieces[0].name or cuts != [(axis, 1, 3, number)]:
            return False
    return True


def _is_plain_projection(entry: Entry) -> bool:
    source = entry.source
    if not isinstance(source, Piece) or source.reindex or source.functions or (source.cuts and entry.hides_head_order):
        return False
    return entry.notation.only_rearranges


def _recurrent(module: str, entries: list[Entry]) -> Line | None:
    paths: dict[tuple[str, str], set[str]] = {}
    for entry in entries:
        found = _RECURRENT.fullmatch(names_in(entry.source)[0])
        if found is None or len(entry.path) < 2 or entry.path[-2] not in _GATES:
            return None
        paths.setdefault((found[2] or "0", "backward" if found[3] else "forward"), set()).add(".".join(entry.path[:-2]))
    hidden = next((piece for e in entries for piece in e.source.pieces() if "weight_hh" in piece.name), None)
    function = {4: "lstm", 3: "gru"}.get(hidden.whole[0] // hidden.whole[1]) if hidden else None
    if function is None or any(len(found) > 1 for found in paths.values()) or ("0", "forward") not in paths:
        return None
    (first,) = paths["0", "forward"]
    layered = (f"{first[: at.start()]}{{layer}}{first[at.end() :]}" for at in re.finditer("0", first))
    for template in itertools.chain([first], layered):
        for to in (template, template.replace("forward", "{direction}")):
            filled = {key: {to.replace("{layer}", key[0]).replace("{direction}", key[1])} for key in paths}
            if filled == paths:
                return _line(function, module, to)
    return None


def claim_lines(entries: Sequence[Entry], model: Model, *, is_idiomatic: bool) -> Iterator[tuple[Line, list[Entry]]]:
    modules: dict[tuple[str, str], dict[str, Entry]] = {}
    for entry in entries:
        module, _, word = entry.name.rpartition(".")
        modules.setdefault((module, entry.parent), {})[word] = entry
    for (module, to), tensors in modules.items():
        members = list(tensors.values())
        comment = next(filter(None, (entry.notation.comment() for entry in members)), "")
        steps = {word: entry.notation.steps(every_size=not is_idiomatic) for word, entry in tensors.items()}
        if is_idiomatic and (line := _equinox_rule(module, to, tensors, model) or _layer_rule(module, to, tensors)):
            yield line, members
        elif set(tensors) <= {"weight", "bias", *STATISTICS} and len(tensors) > 1:
            leaves = {word: (e.path[-1], steps[word]) if steps[word] else e.path[-1] for word, e in tensors.items()}
            yield _line("layer", module, to, leaves, comment=comment), members
        else:
            for word, entry in tensors.items():
                arguments = [steps[word]] if steps[word] else []
                yield (
                    _line("param", entry.name, join(to, entry.path[-1]), *arguments, comment=entry.notation.comment()),
                    [entry],
                )


def _equinox_rule(module: str, to: str, tensors: Mapping[str, Entry], model: Model) -> Line | None:
    """A layer's rule fills Equinox's layer in that layer's own layout, which is mostly PyTorch's."""
    function = _EQUINOX.get(type(model.layer_at(to)))
    if function is None or "weight" not in tensors or any(entry.path[-1] != word for word, entry in tensors.items()):
        return None
    layout = tensors["weight"].notation.layout
    if function == "conv_transpose":
        return _line(function, module, to) if layout.in_out and layout.flipped and not layout.segments else None
    is_plain = all(entry.notation.keeps_order and entry.notation.only_rearranges for entry in tensors.values())
    return (
        _line(function, module, to) if is_plain and tensors["weight"].notation.is_copy and not layout.in_out else None
    )


def _layer_rule(module: str, to: str, tensors: Mapping[str, Entry]) -> Line | None:
    leaves = {word: entry.path[-1] for word, entry in tensors.items()}
    are_copies = all(entry.notation.is_copy for entry in tensors.values())
    if are_copies and leaves in (STATISTICS, STATISTICS | {"weight": "scale", "bias": "bias"}):
        return _line("batch_norm", module, to)
    if "weight" not in tensors or not set(tensors) <= {"weight", "bias"}:
        return None
    if are_copies and leaves == {"weight": "embedding"}:
        return _line("embedding", module, to)

    weight, bias = tensors["weight"].notation, tensors.get("bias")
    rank = len(weight.source)
    if rank == 1 and are_copies:
        return _line("norm", module, to, leaf=_leaf_option(leaves, "scale"))
    if rank == 2:
        return _linear_rule(module, to, weight, bias, _leaf_option(leaves, "kernel"))
    has_usual_leaves = _leaf_option(leaves, "kernel") is None and (bias is None or bias.notation.is_copy)
    return _convolution_rule(module, to, weight) if rank > 2 and has_usual_leaves else None


def _convolution_rule(module: str, to: str, weight: Notation) -> Line | None:
    product, layout = weight.weight.product, weight.layout
    if product is None or layout.scale or layout.segments:
        return None
    window = tuple(range(2, len(weight.source)))
    if weight.only_rearranges and weight.permutation == (*window, 1, 0) and product.window:
        return (
            _line("conv_transpose", module, to, transpose_kernel=True) if layout.in_out else _line("conv", module, to)
        )

    # A window of one element is its own mirror image.
    is_flipped = bool(layout.flipped) or max(weight.source[2:]) == 1
    if is_flipped and weight.permutation == (*window, 0, 1) and layout.in_out and product.groups == 1:
        return _line("conv_transpose", module, to, transpose_kernel=False)

    # A dense layer on patches has the channels innermost, and then the window in its own order.
    strides = [group[0].stride for group in weight.before[1:] if group and group[0].size > 1]
    is_channels_last = strides == sorted(strides, key=lambda stride: (stride > 1, -stride))
    is_dense = not product.window and weight.shape[1:] == weight.source[:1]
    return _line("patch_embed", module, to) if weight.only_rearranges and is_dense and is_channels_last else None


def _linear_rule(
    module: str, to: str, weight: Notation, bias: Entry | None, leaf: str | tuple[str, str] | None
) -> Line | None:
    if not weight.only_rearranges or (weight.weight.product is None and weight.permutation != (1, 0)):
        return None
    in_out = weight.layout.in_out
    if bias is not None:
        # The rule gives the bias the shape and the order of the kernel's outputs.
        outputs = set(weight.before[1 if in_out else 0])
        shape = tuple(size_of(outputs & set(group)) for group in weight.after if not outputs.isdisjoint(group))
        is_in_order = bias.follows or bias.notation.is_copy
        if not (bias.notation.only_rearranges and bias.notation.shape == shape and is_in_order):
            return None
    is_plain = weight.permutation == ((0, 1) if in_out else (1, 0))
    layout = {} if is_plain else {"layout": weight.pattern(), **weight.sizes()}
    stored = "in_out" if in_out else None
    return _line("linear", module, to, comment=weight.comment(), stored=stored, leaf=leaf, **layout)


def _leaf_option(leaves: Mapping[str, str], usual: str) -> str | tuple[str, str] | None:
    if leaves.get("bias", "bias") != "bias":
        return leaves["weight"], leaves["bias"]
    return None if leaves["weight"] == usual else leaves["weight"]
