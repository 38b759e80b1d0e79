"""Noting which weights a model applies to one input, or concatenates, since a port may hold those as one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from fluximport.parity.record.torch_operations import COPIES, ByStorage, TorchOperation, is_plain
from fluximport.parity.record.uses.products import WeightProduct
from fluximport.parity.record.uses.weight_values import WeightView

_Names = dict[str, None]


class Joins:
    def __init__(self) -> None:
        self._groups: list[_Names] = []
        self._applied = ByStorage()
        """For each view of a storage that was an input, the weights that were applied to it."""
        self._makers = ByStorage()
        """The weight whose product each activation is, give or take a bias."""
        self._first_uses: dict[str, int] = {}
        self._clock = itertools.count()

    def found(self) -> list[list[str]]:
        groups = [sorted(group, key=lambda name: self._first_uses.get(name, math.inf)) for group in self._groups]
        return [list(names) for names in dict.fromkeys(map(tuple, groups)) if len(names) > 1]

    def observe(
        self, operation: TorchOperation, views: Sequence[WeightView | None], product: WeightProduct | None
    ) -> None:
        makers = [name for tensor in operation.tensors if (name := self._makers.get(tensor))]
        is_bias = operation.name in ("add", "add_") and any(views)
        if makers and (is_bias or operation.name in COPIES):
            self._makers.set(operation.result, makers[0])
        else:
            for name in makers:
                self._first_uses.setdefault(name, next(self._clock))

        for tensor in operation.written:
            self._applied.set(tensor, {})
        if product:
            self._makers.set(product.result, product.name)
            self._add(product.name, self._applied_to(product.input))
        elif operation.name in COPIES:
            # Each layer may make a copy of its own, in another dtype or in row-major order.
            self._applied.set(operation.result, {_extent(operation.result): self._applied_to(operation.args[0])})
        elif operation.name in ("cat", "stack"):
            self._groups.append(dict.fromkeys(view.name for view in views if view and view.name))

    def _add(self, name: str, group: _Names) -> None:
        if not group:
            self._groups.append(group)
        group[name] = None

    def _applied_to(self, tensor: Any) -> _Names:
        by_extent: dict[tuple[int, int], _Names] = self._applied.get(tensor, {})
        self._applied.set(tensor, by_extent)
        return by_extent.setdefault(_extent(tensor), {})


def _extent(tensor: Any) -> tuple[int, int]:
    return (tensor.storage_offset(), tensor.numel()) if is_plain(tensor) else (0, 0)
