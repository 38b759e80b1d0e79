"""The observer of PyTorch's operations that gathers a model's `WeightUses`."""

from collections.abc import Mapping, Sequence
from typing import Any

from fluximport.parity.record.torch_operations import RECURRENT_GATES, TorchOperation, is_plain
from fluximport.parity.record.uses.folds import Folds
from fluximport.parity.record.uses.functions import WeightFunctions
from fluximport.parity.record.uses.joins import Joins
from fluximport.parity.record.uses.products import product_of
from fluximport.parity.record.uses.splits import Splits
from fluximport.parity.record.uses.sums import Sums
from fluximport.parity.record.uses.weight_values import WeightValues, WeightView
from fluximport.parity.weight_uses import SumTerm, WeightUses


class WeightUseObserver:
    """`state` has each tensor of the model once."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._values = WeightValues(state)
        self._functions = WeightFunctions(self._values)
        self._splits = Splits()
        self._sums = Sums(self._values)
        self._joins = Joins()
        self._folds = Folds(self._values)

    def found(self) -> WeightUses:
        return WeightUses(
            splits=self._splits.found(),
            joins=self._joins.found(),
            sums=self._sums.found(),
            formulas=list(self._functions.formulas),
            folds=self._folds.found,
            norm_formulas=list(self._folds.norm_formulas),
        )

    def __call__(self, operation: TorchOperation) -> None:
        if not all(is_plain(tensor) and tensor.numel() for tensor in operation.tensors):
            return
        if operation.is_view:
            self._splits.observe_view(operation)
            return
        views = [self._values.view_of(tensor) for tensor in operation.tensors]
        if operation.name in RECURRENT_GATES:
            self._observe_recurrent(operation.name, [view for view in views if view and view.name])
            return
        product = product_of(operation, views)
        self._splits.observe(operation, views, product)
        self._sums.observe(operation, product)
        self._joins.observe(operation, views, product)
        self._folds.observe(operation, product)
        self._functions.observe(operation, views)

    def _observe_recurrent(self, kind: str, weights: Sequence[WeightView]) -> None:
        """Each layer and direction lists its matrix for the input, that for the state, and then any two biases."""
        for at in range(len(weights) - 1):
            layer = weights[at : at + 4]
            ranks = [len(weight.shape) for weight in layer if weight.shape[0] == layer[0].shape[0]]
            if ranks == [2, 2, 1, 1]:
                self._note_recurrent_layer(kind, [layer[0], layer[2], layer[1], layer[3]])
            elif ranks[:2] == [2, 2]:
                self._note_recurrent_layer(kind, layer[:2])

    def _note_recurrent_layer(self, kind: str, weights: Sequence[WeightView]) -> None:
        """`weights` has each matrix, followed by its bias if it has one."""
        size = weights[0].shape[0]
        names = [weight.name for weight in weights if weight.name]
        for weight in weights:
            self._splits.note_gates(weight, RECURRENT_GATES[kind])
        if kind == "gru":
            # The reset gate multiplies the state's share of the last third, so only the first two thirds are sums.
            half = len(names) // 2
            self._sums.note([SumTerm(name, 0, size) for name in names[:half]])
            self._sums.note([SumTerm(name, 0, size) for name in names[half:]])
            size = size // 3 * 2
        self._sums.note([SumTerm(name, 0, size) for name in names])
