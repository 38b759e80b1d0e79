"""Noting which products and vectors a model adds up with nothing in between.

`tanh(x @ w + b + h @ u + c)` has the sum `[w, b, u, c]`. In `x + f(x)`, the terms of `x` do not count, since `f` has
read them: a port could not move the bias of `f` into them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fluximport.parity.record.torch_operations import COPIES, ByStorage, TorchOperation, is_plain
from fluximport.parity.record.uses.products import FeatureAxis, WeightProduct
from fluximport.parity.record.uses.weight_values import WeightValues, WeightView
from fluximport.parity.weight_uses import SumTerm


@dataclass(frozen=True)
class _Summand:
    """One operand of a sum."""

    axis: int
    """The axis of its features, counted from its end."""
    terms: tuple[SumTerm, ...]
    has_product: bool


@dataclass
class _Total:
    """An activation that is a sum of terms."""

    axis: FeatureAxis
    terms: tuple[SumTerm, ...]
    has_product: bool
    read: set[range] = field(default_factory=set)
    """The runs of features that something other than a sum has read."""


class Sums:
    def __init__(self, values: WeightValues) -> None:
        self._values = values
        self._sums: dict[tuple[SumTerm, ...], None] = {}
        self._extended: set[tuple[SumTerm, ...]] = set()
        self._totals = ByStorage()

    def found(self) -> list[list[SumTerm]]:
        return [list(terms) for terms in self._sums if len(terms) > 1 and terms not in self._extended]

    def note(self, terms: Sequence[SumTerm]) -> None:
        self._sums[tuple(terms)] = None

    def observe(self, operation: TorchOperation, product: WeightProduct | None) -> None:
        if product:
            self._note_read(product.input)
            self._observe_product(product)
        elif operation.name in ("add", "add_", *COPIES) and operation.kwargs.get("alpha", 1) == 1:
            summands = [summand for tensor in operation.tensors if (summand := self._summand(tensor))]
            self._note_total(operation.result, summands)
        else:
            for tensor in operation.tensors:
                self._note_read(tensor)

    def _observe_product(self, product: WeightProduct) -> None:
        outputs = product.outputs
        summands = [_Summand(product.result_axis, (SumTerm(product.name, outputs.start, outputs.stop),), True)]
        if product.bias is not None and (bias := self._summand(product.bias)):
            # A convolution's bias is given as a plain vector, wherever the channels are.
            summands.append(_Summand(product.result_axis, bias.terms, bias.has_product))
        self._note_total(product.result, summands)

    def _note_total(self, result: Any, summands: Sequence[_Summand]) -> None:
        if not summands or not is_plain(result):
            return
        ordered = sorted(summands, key=lambda summand: not summand.has_product)
        aligned = [summand for summand in ordered if summand.axis == ordered[0].axis]
        terms = tuple(dict.fromkeys(term for summand in aligned for term in summand.terms))
        self.note(terms)
        self._extended.update(summand.terms for summand in aligned if summand.terms != terms)
        # A sum in place may fill only a part of its storage, whose other parts keep their terms.
        if result.numel() * result.element_size() == result.untyped_storage().nbytes():
            self._totals.set(result, _Total(FeatureAxis.of(result, ordered[0].axis), terms, ordered[0].has_product))

    def _summand(self, tensor: Any) -> _Summand | None:
        total: _Total | None = self._totals.get(tensor)
        if total is None:
            return _vector(self._values.view_of(tensor))
        found = total.axis.run_in(tensor)
        if found is None:
            return None
        axis, run = found
        if any(run.start < other.stop and other.start < run.stop for other in total.read):
            return None
        terms = tuple(SumTerm(name, start + run.start, start + run.stop) for name, start, _ in total.terms)
        return _Summand(axis, terms, total.has_product)

    def _note_read(self, tensor: Any) -> None:
        if total := self._totals.get(tensor):
            found = total.axis.run_in(tensor)
            total.read.add(found[1] if found else range(total.axis.size))


def _vector(view: WeightView | None) -> _Summand | None:
    if view is None or view.name is None or (axis := view.vector_axis()) is None:
        return None
    span = max(view.box, key=len)
    return _Summand(axis, (SumTerm(view.name, span.start, span.stop),), False)
