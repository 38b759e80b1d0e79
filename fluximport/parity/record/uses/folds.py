"""Noting where a model scales and shifts each feature of a layer's result, since a port may fold that into the layer.

A batch norm after `conv` gives `(conv(x) - mean) * scale + bias`, with `scale = weight / sqrt(var + eps)`. That is one
convolution with the weight `conv.weight * scale` and the bias `bias + (conv.bias - mean) * scale`. The same holds for a
batch norm that is written out by hand, and for a layer scale.
"""

from dataclasses import dataclass, replace
from typing import Any

from fluximport.parity.formulas import TENSOR, Formula
from fluximport.parity.record.torch_operations import COPIES, ByStorage, TorchOperation, tensors_in
from fluximport.parity.record.uses.products import FeatureAxis, WeightProduct
from fluximport.parity.record.uses.weight_values import WeightValues
from fluximport.parity.weight_uses import Fold

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide"}
_of = Formula.of


@dataclass(frozen=True)
class _AffineLayer:
    """The one layer that would give an activation."""

    name: str
    weight: Formula
    bias: Formula | None
    other_axes: tuple[int, ...]
    """The weight's axes but that of its outputs."""
    is_fold: bool = False
    """Whether it is more than the weight as it is, with a sum of vectors for a bias."""

    def then(self, operation: str, vector: Formula) -> "_AffineLayer":
        """The layer after its result is combined with a vector, which has an entry for each feature."""
        if operation == "add":
            # The last shift comes first, so that it is the tensor that an export solves for.
            bias = vector if self.bias is None else _of("add", vector, self.bias)
            return replace(self, bias=bias, is_fold=self.is_fold or vector.operation not in (TENSOR, "squeeze"))
        if operation == "subtract":
            bias = _of("negative", vector) if self.bias is None else _of("subtract", self.bias, vector)
            return replace(self, bias=bias, is_fold=True)
        weight = _of(operation, self.weight, _of("expand_dims", vector, self.other_axes))
        return replace(self, weight=weight, bias=self.bias and _of(operation, self.bias, vector), is_fold=True)


class Folds:
    """Follows the result of each layer through the scales and shifts after it.

    Attributes:
        found: The fold of each layer whose result was scaled or shifted, by the name of its weight.
        norm_formulas: The scale and the shift of each batch norm.
    """

    def __init__(self, values: WeightValues) -> None:
        self.found: dict[str, Fold] = {}
        self.norm_formulas: dict[Formula, None] = {}
        self._values = values
        self._layers = ByStorage()

    def observe(self, operation: TorchOperation, product: WeightProduct | None) -> None:
        name = operation.name.removesuffix("_")
        if product:
            self._observe_product(product)
        elif "batch_norm" in name and len(operation.args) > 5:
            self._observe_batch_norm(operation)
        elif name in COPIES and (found := self._layer_of(operation.args[0])):
            self._note(operation.result, *found)
        elif not (name in _ARITHMETIC and self._observe_arithmetic(_ARITHMETIC[name], operation)):
            for tensor in operation.written:
                self._layers.set(tensor, None)

    def _observe_product(self, product: WeightProduct) -> None:
        bias = self._vector(product.bias)
        if product.output_axis is None or not product.weight.is_whole or (bias is None and product.bias is not None):
            return
        other_axes = tuple(axis for axis in range(len(product.weight.shape)) if axis != product.output_axis)
        layer = _AffineLayer(product.name, product.weight.formula, bias, other_axes)
        self._note(product.result, product.result_axis, layer)

    def _observe_batch_norm(self, operation: TorchOperation) -> None:
        image, *vectors = operation.args[:5]
        gain, bias, mean, variance = map(self._vector, vectors)
        if mean is None or variance is None or any(argument is True for argument in operation.args):
            return  # It normalises by the statistics of the batch.
        epsilon = [argument for argument in operation.args if isinstance(argument, float)][-1]
        scale = _of("divide", gain or 1.0, _of("sqrt", _of("add", variance, epsilon)))
        scaled_mean = _of("multiply", mean, scale)
        shift = _of("negative", scaled_mean) if bias is None else _of("subtract", bias, scaled_mean)
        self.norm_formulas.update({scale: None, shift: None})

        found = self._layer_of(image)
        if found and found[0] == 1 - image.ndim:
            layer = found[1].then("subtract", mean).then("multiply", scale)
            self._note(operation.result[0], found[0], layer if bias is None else layer.then("add", bias))

    def _observe_arithmetic(self, name: str, operation: TorchOperation) -> bool:
        """Whether the operation scales or shifts each feature of a layer's result."""
        if len(operation.tensors) != 2 or operation.kwargs:
            return False
        activation, other = operation.tensors
        if name in ("add", "multiply") and self._values.view_of(activation):
            other, activation = activation, other
        found, view = self._layer_of(activation), self._values.view_of(other)
        if found is None or view is None or not view.is_whole or view.vector_axis() != found[0]:
            return False
        self._note(operation.result, found[0], found[1].then(name, view.without_unit_axes()))
        return True

    def _note(self, result: Any, axis: int, layer: _AffineLayer) -> None:
        self._layers.set(result, (FeatureAxis.of(result, axis), layer))
        if layer.is_fold:
            self.found[layer.name] = Fold(layer.weight, layer.bias)

    def _layer_of(self, tensor: Any) -> tuple[int, _AffineLayer] | None:
        """The axis of a view that has all the features of a layer's result, and that layer."""
        if (entry := self._layers.get(tensor)) is None:
            return None
        features, layer = entry
        found = features.run_in(tensor)
        return (found[0], layer) if found and len(found[1]) == features.size else None

    def _vector(self, tensor: Any) -> Formula | None:
        """The formula of an argument, if that is a whole vector of weights."""
        view = self._values.view_of(tensor) if tensors_in(tensor) else None
        return view.without_unit_axes() if view and view.is_whole and view.vector_axis() is not None else None
