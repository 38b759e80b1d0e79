"""Weights that PyTorch stores in parts: under weight norm, spectral norm or pruning."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fluximport.errors import Problem
from fluximport.patterns import Pattern
from fluximport.rules.calls import Call
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.rule import Rule
from fluximport.rules.steps.arithmetic import WeightNorm
from fluximport.rules.values import Mismatch, Operation, Value
from fluximport.tensors import LazyTensor, computed, elementwise, widened
from fluximport.text import format_shape

_FIRST_PART = re.compile(
    r"(.*?)(?:(?<![^.])parametrizations\.(\w+)\.original1?|(?<![^.])(\w+)_orig|(?<![^.])(weight)_v)", re.DOTALL
)
_SPELLINGS: dict[str, list[tuple[str, ...]]] = {
    "weight_norm": [("{}_v", "{}_g"), ("parametrizations.{}.original1", "parametrizations.{}.original0")],
    "spectral_norm": [
        ("{}_orig", "{}_u", "{}_v"),
        ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v"),
    ],
    "pruned": [("{}_orig", "{}_mask")],
}


class WeightParts(NamedTuple):
    """The entries that stand for the tensor `name`."""

    name: str
    method: str
    entries: list[str]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


def find_parts(names: Sequence[str], entries: Container[str]) -> Iterator[WeightParts]:
    """Each whole set of parts whose first is among `names`."""
    for name in names:
        if name.endswith(("_orig", "_v", "original", "original1")) and (found := _FIRST_PART.fullmatch(name)):
            module, tensor = found[1], found[2] or found[3] or found[4]
            for method, spellings in _SPELLINGS.items():
                for spelling in spellings:
                    parts = [module + part.format(tensor) for part in spelling]
                    if parts[0] == name and all(part in entries for part in parts):
                        yield WeightParts(module + tensor, method, parts)


def merge(state: StateDict, parts: WeightParts, *, is_transposed_conv: bool = False) -> None:
    """Put the tensor in the place of its parts."""
    values = [state.entries.pop(name) for name in parts.entries]
    operations = {"weight_norm": WeightNorm(), "spectral_norm": _SpectralNorm(is_transposed_conv), "pruned": _Pruned()}
    state.add(parts.name, Value.of(operations[parts.method], values))


@dataclass(frozen=True, repr=False)
class _WeightNormRule(Edit):
    @property
    def call(self) -> Call:
        return Call.of("weight_norm", self.pattern.text)

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        found = find_parts(state.candidates(self.pattern), state.entries)
        matched = [p for p in found if p.method == "weight_norm" and self.pattern.match(p.module) is not None]
        problems: list[Problem] = []
        for parts in matched:
            try:
                merge(state, parts)
            except Mismatch as mismatch:
                problems.append(self.problem(parts.module, mismatch))
        return EditResult(bool(matched), problems)


def weight_norm(name: str) -> Rule:
    """Merge a module's weight-norm length and direction, in either of PyTorch's spellings, into its `weight`.

    Weight norm, spectral norm and pruning usually need no rule: their parts are merged as PyTorch does in eval mode,
    unless a rule or a leaf asks for a part by name. That happens after the edits, so this rule is for putting before
    a `split` or a `tie` of such a weight.

    Args:
        name: A pattern for the module that has `weight_g` and `weight_v`, or `parametrizations.weight`.

    Returns:
        A rule that edits the state dict.

    Examples:
        >>> weights = {"fc.weight_g": np.array([[10.0]]), "fc.weight_v": np.array([[3.0, 4.0]])}
        >>> fx.import_torch_ckpt(weights, [fx.weight_norm("fc"), fx.linear("fc")])["params"]["fc"]["kernel"].tolist()
        [[6.0], [8.0]]
    """
    return _WeightNormRule(Pattern(name))


def _arithmetic(function: Callable[..., Any], inputs: Sequence[LazyTensor], like: LazyTensor) -> LazyTensor:
    def run(*arrays: NDArray[Any]) -> Any:
        return function(*map(widened, arrays))

    return computed(run, inputs, like.shape, like.dtype, name="a merged weight", held=np.float64)


@dataclass(frozen=True)
class _SpectralNorm(Operation):
    """`w / (u · w v)`, as PyTorch computes it in eval mode."""

    is_transposed_conv: bool

    def __repr__(self) -> str:
        return "spectral_norm"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        sigma = self._sigma(inputs)
        return _arithmetic(lambda w, u, v: w / sigma(w, u, v), inputs, inputs[0])

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        """Scale `u` so that PyTorch divides by what it did before, and so gets `result`."""
        sigma, (weight, left, right) = self._sigma(inputs), inputs
        return [
            _arithmetic(lambda new, w, u, v: new * sigma(w, u, v), [result, *inputs], weight),
            _arithmetic(lambda new, u, v: u / sigma(new, u, v), [result, left, right], left),
            right,
        ]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        raise Mismatch("PyTorch trained it before spectral normalisation, so its moments do not apply. Use fx.fresh.")

    def _sigma(self, inputs: Sequence[LazyTensor]) -> Callable[..., Any]:
        weight, left, right = inputs
        is_pair = left.ndim == right.ndim == 1 and left.size * right.size == weight.size
        axes = [axis for axis, size in enumerate(weight.shape) if is_pair and size == left.size]
        usual = int(self.is_transposed_conv)
        if usual not in axes and len(axes) != 1:
            raise Mismatch(f"its spectral norm's vectors fit no one axis of the weight {format_shape(weight.shape)}")
        axis = usual if usual in axes else axes[0]
        return lambda w, u, v: np.vdot(u, np.moveaxis(w, axis, 0).reshape(len(u), -1) @ v)


class _Pruned(Operation):
    """A tensor times its mask."""

    def __repr__(self) -> str:
        return "pruned"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        if inputs[0].shape != inputs[1].shape:
            raise Mismatch(f"its mask {format_shape(inputs[1].shape)} does not fit {format_shape(inputs[0].shape)}")
        return elementwise(np.multiply, inputs, inputs[0].dtype, name="a pruned weight")

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        """An element that training brought back is no longer masked."""
        return [
            _arithmetic(lambda new, w, mask: np.where((mask != 0) | (new != 0), new, w), [result, *inputs], inputs[0]),
            _arithmetic(lambda new, mask: (mask != 0) | (new != 0), [result, inputs[1]], inputs[0]),
        ]

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return inputs[0]
