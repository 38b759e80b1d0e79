"""LSTMs, GRUs and plain RNNs."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from fluximport.errors import RuleError
from fluximport.patterns import join, numbers_in, prefixes
from fluximport.rules.calls import Call
from fluximport.rules.fusion import cut
from fluximport.rules.layers.kind import Layer, in_flax
from fluximport.rules.layers.layer_rule import (
    Claim,
    Conversion,
    LayerRule,
    OtherTrace,
    Scope,
    TorchModule,
    TracedLayer,
    Twin,
    require_rank,
)
from fluximport.rules.model import ModelNode
from fluximport.rules.rule import Rule
from fluximport.rules.steps.arithmetic import AbsentBias, BiasSum, Concat
from fluximport.rules.steps.step import transpose
from fluximport.rules.values import Mismatch, Value
from fluximport.text import format_shape

LstmCell = Literal["linen", "nnx", "nnx_optimized"]
GruCell = Literal["linen", "nnx"]
_NAMES = {4: "LSTM", 3: "GRU", 1: "RNN"}
_TENSORS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_OTHER_CLASSES = ("Linear", "Conv", "Norm", "Embedding", "Attention")
_BACKWARD = re.compile(r"(?<![a-z])(backward|bwd|bw|reverse|reversed|rev)(?![a-z])")


class _TorchCell(NamedTuple):
    """One layer and direction of a PyTorch module."""

    suffix: str
    layer: int
    direction: str


class CellWeights(NamedTuple):
    """The four tensors of one of PyTorch's cells, each with all its gates stacked along the first axis."""

    input: Value
    hidden: Value
    input_bias: Value | None
    hidden_bias: Value | None


def _cells_of(module: TorchModule) -> list[_TorchCell]:
    if module.peek("weight_ih") is not None:
        return [_TorchCell("", 0, "forward")]
    cells = []
    for layer in itertools.takewhile(lambda n: module.peek(f"weight_ih_l{n}") is not None, itertools.count()):
        cells.append(_TorchCell(f"_l{layer}", layer, "forward"))
        if module.peek(f"weight_ih_l{layer}_reverse") is not None:
            cells.append(_TorchCell(f"_l{layer}_reverse", layer, "backward"))
    return cells


def cell_tensors(module: TorchModule) -> list[list[str]]:
    """The names of the two weights and the two biases, for each layer and direction of a recurrent module."""
    return [[name + cell.suffix for name in _TENSORS] for cell in _cells_of(module)]


def gate_count(module: TorchModule) -> int | None:
    """4 for an LSTM, 3 for a GRU and 1 for a plain RNN. None for any other module."""
    cells = _cells_of(module)
    hidden = module.peek(f"weight_hh{cells[0].suffix}") if cells else None
    if hidden is None or len(hidden.shape) != 2 or not hidden.shape[1]:
        return None
    return 4 if module.peek("weight_hr_l0") is not None else hidden.shape[0] // hidden.shape[1]


@dataclass(frozen=True)
class _RecurrentConversion(Conversion):
    gates: int
    cell: str | None = None
    target_fields = ("layer", "direction")

    def __call__(self, module: TorchModule) -> Iterator[Claim]:
        cells = _cells_of(module)
        taken = [[module.take(name) for name in names] for names in cell_tensors(module)]
        if not module.took:
            return
        if module.peek("weight_hr_l0") is not None:
            raise Mismatch("it has a projection (proj_size), which no Flax cell has. Use fx.layer with your own cell.")
        for path, values in zip(self._paths(module, cells), taken, strict=True):
            weights = self._checked(*values)
            cell = module.scope.layer_at(path)
            leaves = cell.own_leaves(self.gates, weights, module.name) if isinstance(cell, RecurrentCell) else None
            if leaves is None:
                flax_leaves = {4: _lstm_leaves, 3: _gru_leaves, 1: _rnn_leaves}[self.gates]
                leaves = flax_leaves(weights, self.cell or self._layout_in_model(module, path), module.name)
            yield from (Claim(join(path, leaf), value) for leaf, value in leaves)

    def rule_call(self, name: str, to: str | None) -> Call:
        return Call.of(_NAMES[self.gates].lower(), name, to=to, cell=self.cell)

    def twins(self, rule: LayerRule, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        if rule.pattern.match(layer.name) is None or any(word in layer.torch_class for word in _OTHER_CLASSES):
            return None
        return [_last_layer(rule, layer, other)]

    def _checked(self, input: Value | None, hidden: Value | None, *biases: Value | None) -> CellWeights:
        if input is None or hidden is None or (biases[0] is None) != (biases[1] is None):
            raise Mismatch("some of its weights or biases are absent, skipped, or claimed by an earlier rule")
        for weight in (input, hidden):
            require_rank(weight, len(weight.shape) == 2, "rank 2")
        rows = self.gates * hidden.shape[1]
        if {input.shape[0], hidden.shape[0]} != {rows} or any(b is not None and b.shape != (rows,) for b in biases):
            raise Mismatch(
                f"{hidden.entries()[0]} is {format_shape(hidden.shape)}, and for this width every tensor of "
                f"PyTorch's {_NAMES[self.gates]} has {rows} rows. Is it another kind of layer?"
            )
        return CellWeights(input, hidden, *biases)

    def _layout_in_model(self, module: TorchModule, path: str) -> str:
        if module.scope.shape_at(join(path, "dense_i.kernel")):
            return "nnx_optimized" if self.gates == 4 else "nnx"
        return "nnx" if module.scope.shape_at(join(path, "if_.kernel")) else "linen"

    def _paths(self, module: TorchModule, cells: list[_TorchCell]) -> list[str]:
        if module.to is not None and {"layer", "direction"} & set(module.to.fields):
            return [module.target(layer=str(cell.layer), direction=cell.direction) for cell in cells]
        base = module.target()
        if found := self._paths_in_model(module, base, cells):
            return found
        is_deep, is_two_way = cells[-1].layer > 0, cells[-1].direction == "backward"
        return [
            join(join(base, str(cell.layer) if is_deep else ""), cell.direction if is_two_way else "") for cell in cells
        ]

    def _paths_in_model(self, module: TorchModule, base: str, cells: list[_TorchCell]) -> list[str]:
        """Pair the cells with those that the model has at or below `base`, by number and by direction."""
        found = _cells_in_model(module.scope, base, layers=cells[-1].layer + 1)
        if not found:
            return []
        by_direction: dict[str, list[str]] = {"forward": [], "backward": []}
        for node, (root, below) in found.items():
            is_backward = len(found) > 1 and _runs_backward(node, below)
            by_direction["backward" if is_backward else "forward"].append(join(root, below))
        for direction, paths in by_direction.items():
            wanted = sum(cell.direction == direction for cell in cells)
            differ_only_in_numbers = len({re.sub(r"\d+", "", path) for path in paths}) <= 1
            if len(paths) != wanted or not differ_only_in_numbers:
                raise self._unpaired(module, len(cells), found)
            paths.sort(key=numbers_in)
        return [by_direction[cell.direction][cell.layer] for cell in cells]

    def _unpaired(self, module: TorchModule, count: int, nodes: Iterable[ModelNode]) -> Mismatch:
        if self.gates == 1:
            # A plain RNN is only ever inferred, so it has no rule to take a target.
            advice = "Number them in order."
        else:
            rule = self.rule_call(module.name, "rnn_{layer}.{direction}_rnn.cell")
            advice = f"Say where each goes, as in {rule.advice()}."
        paths = ", ".join("/".join(node.path) for node in nodes)
        return Mismatch(f"its {count} cells do not pair up plainly with the model's ({paths}). {advice}")


def _cells_in_model(scope: Scope, base: str, layers: int) -> dict[ModelNode, tuple[str, str]]:
    """The model's cells under `base`, `base.0` and so on, each with that root and its own path below it."""
    found: dict[ModelNode, tuple[str, str]] = {}
    if scope.model is None:
        return found
    numbered = [join(base, str(layer)) for layer in range(layers)]
    for root in (base, *numbered):
        for top in scope.model.find(scope.moves.follow(root).path):
            for node in filter(_is_cell, top.walk()):
                found.setdefault(node, (root, ".".join(node.path[len(top.path) :])))
    return found


def _runs_backward(node: ModelNode, path: str) -> bool:
    if isinstance(node.layer, RecurrentCell) and node.layer.runs_backward:
        return True
    return _BACKWARD.search(path.lower()) is not None


def _is_cell(node: ModelNode) -> bool:
    # The leaves decide, and not the node's layer: linen runs a copy of an inline cell at the path of its parent.
    layouts = ({"ii", "hi"}, {"ir", "hr"}, {"i", "h"}, {"dense_i", "dense_h"}, {"kernel", "recurrent_kernel"})
    return any(names <= node.children.keys() for names in layouts)


def _last_layer(rule: LayerRule | None, layer: TracedLayer, other: OtherTrace) -> Twin:
    """PyTorch gives the output of its last layer alone. In Flax that comes from a wrapper around the cells."""

    def cell(number: int) -> str:
        if rule is not None and rule.to is not None and "layer" in rule.to.fields:
            return rule.target(layer.name, layer=str(number), direction="forward")
        return join(layer.name if rule is None else rule.target(layer.name, direction="forward"), str(number))

    def is_wrapper(path: str) -> bool:
        widths = (shape[-1:] for shape in other.output_shapes(path))
        return other.module_class(path) in ("RNN", "Bidirectional") and layer.features.shape in widths

    last = [cell(0).removesuffix(".0"), *itertools.takewhile(other.holds, map(cell, itertools.count()))][-1]
    wrappers = filter(is_wrapper, () if layer.torch_class.endswith("Cell") else (last, *prefixes(last)))
    return Twin(next(wrappers, last), layer.features)


def _gates(value: Value, count: int) -> list[Value]:
    return list(cut(value, [value.shape[0] // count] * count))


def summed_bias(weights: CellWeights, name: str) -> Value:
    """The sum of a cell's two biases, or zeros if the module `name` has none."""
    if weights.input_bias is None or weights.hidden_bias is None:
        return weights.hidden.then(AbsentBias(name))
    return Value.of(BiasSum(), [weights.input_bias, weights.hidden_bias])


def _rnn_leaves(weights: CellWeights, layout: str, name: str) -> Iterator[tuple[str, Value]]:
    prefix = "dense_" if layout == "nnx" else ""
    yield f"{prefix}i.kernel", weights.input.then(transpose())
    yield f"{prefix}i.bias", summed_bias(weights, name)
    yield f"{prefix}h.kernel", weights.hidden.then(transpose())


def _lstm_leaves(weights: CellWeights, layout: str, name: str) -> Iterator[tuple[str, Value]]:
    bias = summed_bias(weights, name)
    if layout == "nnx_optimized":
        yield "dense_i.kernel", weights.input.then(transpose())
        yield "dense_h.kernel", weights.hidden.then(transpose())
        yield "dense_h.bias", bias
        return
    parts = (_gates(value, 4) for value in (weights.input, weights.hidden, bias))
    for gate, input, hidden, gate_bias in zip("ifgo", *parts, strict=True):
        # NNX's layers are attributes, and `if` is a keyword.
        input_layer = "if_" if (gate, layout) == ("f", "nnx") else f"i{gate}"
        yield f"{input_layer}.kernel", input.then(transpose())
        yield f"h{gate}.kernel", hidden.then(transpose())
        yield f"h{gate}.bias", gate_bias


def _gru_leaves(weights: CellWeights, layout: str, name: str) -> Iterator[tuple[str, Value]]:
    if weights.input_bias is None or weights.hidden_bias is None:
        biases = _gates(weights.hidden.then(AbsentBias(name)), 3)
        new_hidden_bias = biases[2]
    else:
        inputs, hiddens = _gates(weights.input_bias, 3), _gates(weights.hidden_bias, 3)
        # The reset gate multiplies the new gate's hidden bias, so that one cannot join the other.
        biases = [*(Value.of(BiasSum(), pair) for pair in zip(inputs[:2], hiddens, strict=False)), inputs[2]]
        new_hidden_bias = hiddens[2]
    if layout == "nnx":
        if new_hidden_bias.tensor.read().any():
            raise Mismatch(
                "nnx.GRUCell has no b_hn, the bias that PyTorch adds inside the reset gate's product, and this "
                "GRU's b_hn is not zero. Use linen's GRUCell, or an NNX cell of your own with the same six "
                "linear layers (ir, iz, in, hr, hz, hn)."
            )
        yield "dense_i.kernel", weights.input.then(transpose())
        yield "dense_h.kernel", weights.hidden.then(transpose())
        yield "dense_i.bias", Value.of(Concat(0), biases)
        return
    for gate, input, hidden, bias in zip(
        "rzn", _gates(weights.input, 3), _gates(weights.hidden, 3), biases, strict=True
    ):
        yield f"i{gate}.kernel", input.then(transpose())
        yield f"i{gate}.bias", bias
        yield f"h{gate}.kernel", hidden.then(transpose())
    yield "hn.bias", new_hidden_bias


def _rule(gates: int, name: str, to: str | None, cell: str | None, layouts: tuple[str, ...]) -> Rule:
    rule = LayerRule.of(name, to, _RecurrentConversion(gates, cell))
    if cell is not None and cell not in layouts:
        raise RuleError(f"{rule!r}: cell= is one of {', '.join(map(repr, layouts))}")
    return rule


def lstm(name: str, *, to: str | None = None, cell: LstmCell | None = None) -> Rule:
    """An `LSTM` or `LSTMCell`, into one Flax cell for each layer and direction. PyTorch's two biases are summed.

    An LSTM with `proj_size` is refused, since no Flax cell has a projection.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax cells. It may use `{layer}`, counted from 0, and `{direction}`, which is `forward` or
            `backward`. Otherwise the cells that `like` has under the path pair up by their numbers and directions.
            Without `like`, they go to `name.{layer}.{direction}`, less the parts that do not vary.
        cell: `"linen"` for either linen cell, `"nnx"` for `nnx.LSTMCell`, or `"nnx_optimized"`. By default it
            is read from `like`, or else is `"linen"`.

    Returns:
        A layer rule.

    Examples:
        >>> weights = {"rnn.weight_ih_l0": np.ones((12, 5)), "rnn.weight_hh_l0": np.ones((12, 3))}
        >>> cell = fx.import_torch_ckpt(weights, [fx.lstm("rnn", to="cell_{layer}")])["params"]["cell_0"]
        >>> sorted(cell), cell["ii"]["kernel"].shape
        (['hf', 'hg', 'hi', 'ho', 'if', 'ig', 'ii', 'io'], (5, 3))
    """
    return _rule(4, name, to, cell, get_args(LstmCell))


def gru(name: str, *, to: str | None = None, cell: GruCell | None = None) -> Rule:
    """A `GRU` or `GRUCell`, into one Flax cell for each layer and direction.

    `nnx.GRUCell` lacks PyTorch's bias `b_hn`, so for that cell planning reads it, and refuses unless it is zero.

    Args:
        name: A pattern for the PyTorch module.
        to: The path of the Flax cells. It may use `{layer}`, counted from 0, and `{direction}`, which is `forward` or
            `backward`. Otherwise the cells that `like` has under the path pair up by their numbers and directions.
            Without `like`, they go to `name.{layer}.{direction}`, less the parts that do not vary.
        cell: `"linen"` or `"nnx"`. By default it is read from `like`, or else is `"linen"`.

    Returns:
        A layer rule.

    Examples:
        >>> weights = {"rnn.weight_ih_l0": np.ones((9, 5)), "rnn.weight_hh_l0": np.ones((9, 3))}
        >>> cell = fx.import_torch_ckpt(weights, [fx.gru("rnn")])["params"]["rnn"]
        >>> sorted(cell), cell["ir"]["kernel"].shape
        (['hn', 'hr', 'hz', 'in', 'ir', 'iz'], (5, 3))
    """
    return _rule(3, name, to, cell, get_args(GruCell))


@dataclass(frozen=True)
class RecurrentCell(Layer):
    classes = in_flax("LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell")

    runs_backward: bool = False

    def own_leaves(self, gates: int, weights: CellWeights, name: str) -> Iterable[tuple[str, Value]] | None:
        """The cell's leaves from the tensors of PyTorch's module `name`, or None if it has one of Flax's layouts."""
        return None

    def infer(self, module: TorchModule) -> Iterable[Claim]:
        return self.infer_below(module)

    @classmethod
    def infer_below(cls, module: TorchModule) -> Iterable[Claim]:
        if (gates := gate_count(module) or 0) not in _NAMES:
            return ()
        # A model that keeps PyTorch's own parameter names gets the tensors as they are.
        if any(module.scope.shape_at(module.target(name)) for name in ("weight_ih", "weight_ih_l0")):
            return ()
        return _RecurrentConversion(gates)(module)

    @classmethod
    def run_backward_by(cls, wrapper: Any) -> Any:
        """The cell that a module runs from the end of the sequence, or None."""
        names = {base.__name__ for base in type(wrapper).__mro__ if base.__module__.startswith("flax.")}
        if "Bidirectional" in names:
            return getattr(wrapper.backward_rnn, "cell", None)
        return wrapper.cell if "RNN" in names and wrapper.reverse else None

    @classmethod
    def inferred_twins(cls, layer: TracedLayer, other: OtherTrace) -> list[Twin] | None:
        return [_last_layer(None, layer, other)] if layer.torch_class in _NAMES.values() else None
