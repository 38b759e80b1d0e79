"""The LoRA factors among the parameters, with the scale at which their layer applies them."""

from collections.abc import Mapping
from functools import cache

import numpy as np

from fluximport.dataflow.graph import Graph
from fluximport.dataflow.inlining import outline
from fluximport.dataflow.leaf_uses import as_input
from fluximport.dataflow.low_rank import update_scale
from fluximport.errors import Problem, unsuited
from fluximport.exporting.lora import Factors
from fluximport.rules.apart.rules import Lora, rule_for
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.steps.affine import scale
from fluximport.targets import Target
from fluximport.targets.leaves import is_array
from fluximport.tensors import LazyTensor


def scaled_factors(
    matching: Matching, target: Target, pairs: Mapping[Slot, tuple[Slot, Slot]], leaves: Mapping[Slot, LazyTensor]
) -> tuple[dict[Slot, Factors], list[Problem]]:
    """For each kernel in `pairs`, factors whose plain product is what its layer adds to it.

    Flax's own layers have no scale. For a layer that `fx.lora` names, the rule gives it, or else a blueprint shows it.
    """
    rules = [rule for rule in matching.request.rules if isinstance(rule, Lora)]
    positions = {slot: position for position, slot in enumerate(target.entries)}

    @cache
    def program() -> Graph | None:
        try:
            # A NumPy example would be multiplied by a scale before the program saw either.
            traced, _ = target.trace(prepare=lambda leaf: as_input(leaf) if is_array(leaf) else leaf)
        except Exception:  # The model's code may raise anything. The scale is then unknown, which is refused.
            return None
        return outline(traced)

    factors, problems = {}, []
    for leaf in matching.leaves:
        if leaf.slot is None or leaf.slot not in pairs:
            continue
        a, b = pairs[leaf.slot]
        rule = rule_for(rules, leaf.value.sources())
        number = 1.0 if rule is None else rule.scale
        if number is None and target.model.flow is None:
            number = 1.0
        elif number is None and (graph := program()):
            number = update_scale(graph, *(graph.inputs[positions[slot]] for slot in (leaf.slot, a, b)))
        if number is None:
            reason = "the model's program does not show the scale of its LoRA update. Give it as fx.lora(..., scale=)."
            problems.append(unsuited(leaf.path, reason))
        else:
            factors[leaf.slot] = Factors(leaves[a], _scaled(leaves[b], number))
    return factors, problems


def _scaled(factor: LazyTensor, number: float) -> LazyTensor:
    if number == 1:
        return factor
    return scale(number).do(factor if factor.dtype.itemsize >= 4 else factor.astype(np.float32))
