"""Pairing outputs of one size, such as a mean and a variance, whose heads no values can tell apart."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax

from fluximport.dataflow.unrolled import UnrolledGraph
from fluximport.discovery.cells import Cells
from fluximport.discovery.doubts import Doubt
from fluximport.parity.recording import ROOT, Recording
from fluximport.targets.trees import key_of
from fluximport.text import listing


class Outputs:
    """`keys` pairs them by name, or else by position. `shapes` is the pytree that the JAX model returns."""

    def __init__(self, graph: UnrolledGraph, shapes: Any, recording: Recording) -> None:
        theirs = next(call.outputs for call in recording.calls[::-1] if call.module == ROOT)
        by_size: dict[int, list[tuple[int, Any]]] = {}
        for value, (path, shape) in zip(graph.outputs, jax.tree.leaves_with_path(shapes), strict=True):
            by_size.setdefault(shape.size, []).append((value, path))
        self.keys: dict[int, str] = {}
        self._unpaired: list[Mapping[int, str]] = []
        for size, ours in by_size.items():
            keys = [key for key, array in theirs.items() if array.size == size]
            names = {value: ".".join(str(key_of(entry)) for entry in path) for value, path in ours}
            if len(ours) < 2 or len(keys) < 2:
                continue
            if shared := {value: name for value, name in names.items() if name in keys}:
                self.keys |= shared
            elif len(ours) == len(keys) and not any(isinstance(path[-1], jax.tree_util.DictKey) for _, path in ours):
                self.keys |= dict(zip(names, keys, strict=True))
            else:
                self._unpaired.append(names)

    def doubts(self, cells: Cells) -> Iterator[Doubt]:
        """Outputs that nothing pairs, and whose own layers have the same shapes."""
        for names in self._unpaired:
            heads: dict[tuple[object, ...], list[str]] = {}
            for value, name in names.items():
                own = cells.among(cells.masks[value] & ~cells.behind(other for other in names if other != value))
                heads.setdefault(tuple(cell.shape for cell in own), []).append(name)
            for alike in (alike for shapes, alike in heads.items() if shapes and len(alike) > 1):
                yield Doubt(
                    f"The outputs {listing(alike)} could stand for each other.",
                    "Return them under PyTorch's names, or as a tuple in PyTorch's order.",
                )
