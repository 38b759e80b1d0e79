"""Checking the layout of each imported leaf against how the model uses it, where the shapes would fit either way."""

from collections.abc import Iterator, Sequence

from fluximport.errors import Problem
from fluximport.rules.engine.layouts.advice import problems_of
from fluximport.rules.engine.layouts.channel_counts import wrong_channel_counts
from fluximport.rules.engine.layouts.dilated import dilated_convolutions
from fluximport.rules.engine.layouts.flattening import flattened_maps
from fluximport.rules.engine.layouts.orientation import square_experts, turned_matrices
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.engine.layouts.stack_axes import misplaced_stacks
from fluximport.rules.engine.layouts.windows import misplaced_windows
from fluximport.rules.engine.matching import Leaf, Request


def layout_problems(request: Request, leaves: Sequence[Leaf]) -> Iterator[Problem]:
    model = request.model
    if model is None or not request.infer:
        return
    origins = [Origin(leaf, leaf.slot, model) for leaf in leaves if leaf.slot and leaf.value.shape == leaf.slot.shape]
    stacks = misplaced_stacks(origins)
    yield from stacks.values()
    # On the wrong axis, a stack makes every other axis look wrong too.
    origins = [origin for origin in origins if not any(each.rule in stacks for each in origin.leaf.positions)]
    windows = list(misplaced_windows(origins))
    origins = [origin for origin in origins if all(origin is not each.origin for each in windows)]
    turned = {each.origin: each for each in turned_matrices(origins)}
    maps = list(flattened_maps(model, origins, turned))
    # One rule settles both doubts about a module, since an edited tensor is not checked again.
    settled = {module for each in maps for module in each.origin.modules}
    advice = [*windows, *maps, *(each for origin, each in turned.items() if settled.isdisjoint(origin.modules))]
    advice += [*square_experts(origins), *dilated_convolutions(origins), *wrong_channel_counts(origins)]
    yield from problems_of(advice, origins)
    if model.flow is not None and model.flow.failure:
        reason = (
            f"the forward pass could not be traced ({model.flow.failure}), so no layout is checked against it. "
            "Check the example arguments of fx.blueprint."
        )
        yield Problem("assumption", facts={"reason": reason})
