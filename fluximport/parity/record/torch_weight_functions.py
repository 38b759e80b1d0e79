"""Noting what PyTorch computes from one weight alone, element by element, since a port may store that result.

Mamba runs `-torch.exp(self.A_log.float())`, which gives `{"A_log": [("exp",), ("exp", "neg")]}`.
"""

from collections.abc import Mapping
from typing import Any

from fluximport.parity.record.torch_operations import ByStorage, Operation

_FUNCTIONS = {"exp", "log", "neg", "sigmoid", "softplus", "tanh", "sqrt", "reciprocal"}
_COPIES = {"_to_copy", "clone"}


class WeightFunctions:
    """An observer of operations. `chains` has, for each tensor, each run of functions that was applied to it."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.chains: dict[str, list[tuple[str, ...]]] = {}
        self._made_from = ByStorage()
        for name, tensor in state.items():
            self._made_from.set(tensor, (name, ()))

    def __call__(self, operation: Operation) -> None:
        if operation.name not in _FUNCTIONS and operation.name not in _COPIES:
            return
        origin = self._made_from.get(operation.args[0])
        if origin is None:
            return
        name, chain = origin
        if operation.name in _FUNCTIONS:
            chain = (*chain, operation.name)
            if chain not in self.chains.setdefault(name, []):
                self.chains[name].append(chain)
        self._made_from.set(operation.result, (name, chain))
