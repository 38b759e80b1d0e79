"""The LoRA factors among the parameters, with the scale at which their layer applies them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fluximport.errors import Problem, unsuited
from fluximport.exporting.lora import Factors
from fluximport.rules.engine.lora_leaves import FactorFinder, matrix_shapes
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.steps.affine import scale
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor


class FoundFactors(NamedTuple):
    by_kernel: dict[Slot, Factors]
    """Factors whose plain product is what the layer adds to its kernel."""
    slots: set[Slot]
    """The leaves that are factors, with a known scale or not."""
    problems: list[Problem]


def scaled_factors(matching: Matching, leaves: Mapping[Slot, LazyTensor]) -> FoundFactors:
    """The factors among `leaves`, which are the parameters."""
    finder = FactorFinder(matching.request, matching.leaves, by_path=not matching.request.infer)
    found = FoundFactors({}, set(), [])
    for leaf in matching.leaves:
        places = finder.places(leaf)
        if leaf.slot is None or places is None:
            continue
        slots = finder.slots(places)
        if slots is None or not all(slot in leaves for slot in slots):
            continue
        found.slots.update(slots)
        try:
            number = finder.scale(leaf, places)
        except Mismatch as mismatch:
            found.problems.append(unsuited(leaf.path, f"{mismatch}."))
            continue
        a, b = (leaves[slot] for slot in slots)
        a_shape, b_shape = matrix_shapes(leaf.slot.shape, a.shape, b.shape)
        found.by_kernel[leaf.slot] = Factors(a.reshape(a_shape), _scaled(b.reshape(b_shape), number))
    return found


def _scaled(factor: LazyTensor, number: float) -> LazyTensor:
    if number == 1:
        return factor
    return scale(number).do(factor if factor.dtype.itemsize >= 4 else factor.astype(np.float32))
