"""Refusing a weight that has its leaf's shape, and may still be in the wrong order.

PyTorch flattens a map of 4 channels and 3 x 3 positions as (c h w), and a Flax model as (h w c). The linear layer
that follows has 36 inputs either way, so no shape is wrong, but each input would meet another's weights.

There is one policy, for every kind of model and of rule: a doubt is an error, until a rule states the order.
`Origin` (in `origin.py`) says what counts as stating it. The checks are in three files:

- `feature_maps.py`: flattens and pixel shuffles, as the model's data flow shows them.
- `widths.py`: the same where there is no data flow, judged by the widths of the layers.
- `equal_axes.py`: square matrices, convolutions and stacks that also fit with two axes swapped.

A check gives only data: a cause, its facts, and the rule for either answer. `diagnostics/layouts.py` has the words.
"""

from collections.abc import Iterable, Iterator, Sequence

from fluximport.errors import Problem
from fluximport.patterns import Pattern, for_every_block
from fluximport.rules.engine.layouts.equal_axes import (
    dilated_convolutions,
    misplaced_stacks,
    misplaced_windows,
    turned_matrices,
    unchecked_weights,
)
from fluximport.rules.engine.layouts.feature_maps import reordered_maps, wrong_channel_counts
from fluximport.rules.engine.layouts.origin import Doubt, Origin, as_it_is
from fluximport.rules.engine.layouts.widths import possible_maps
from fluximport.rules.engine.matching import Leaf, Request


def layout_problems(request: Request, leaves: Sequence[Leaf]) -> list[Problem]:
    """A problem of the kind `layout` for each doubt about these leaves."""
    fitting = [leaf for leaf in leaves if leaf.slot is None or leaf.value.shape == leaf.slot.shape]
    origins = [Origin(leaf, request.model) for leaf in fitting]

    # On the wrong axis, a stack makes every other axis look wrong too, so its leaves get no other check.
    stacks = misplaced_stacks(origins)
    placed = [origin for origin in origins if not stacks or stacks.keys().isdisjoint(origin.stack_rules)]
    doubts = _doubts(request, placed)

    failure = request.model.flow.failure if request.model and request.model.flow else ""
    if failure and any(origin.needed_flow for origin in origins):
        return [_untraceable(origins, failure)]
    return [*stacks.values(), *_problems(doubts, origins)]


def _doubts(request: Request, origins: Sequence[Origin]) -> list[Doubt]:
    if not request.infer:
        # Neither the layers nor the data flow are known, so only the widths can raise a doubt.
        return list(possible_maps(origins))
    windows = list(misplaced_windows(origins))
    misplaced = {doubt.origin for doubt in windows}
    origins = [origin for origin in origins if origin not in misplaced]

    turned = list(turned_matrices(origins, request.mixed_layouts))
    maps = list(reordered_maps(origins, turned, request.model.flow if request.model else None))
    # The rules for a map also turn its weight, so a module with both doubts is reported once.
    with_map = {module for doubt in maps for module in doubt.origin.modules}
    only_turned = [doubt for doubt in turned if with_map.isdisjoint(doubt.origin.modules)]
    return [
        *windows,
        *maps,
        *only_turned,
        *dilated_convolutions(origins),
        *wrong_channel_counts(origins),
        *possible_maps(origins),
        *unchecked_weights(origins),
    ]


def _untraceable(origins: Sequence[Origin], failure: str) -> Problem:
    unchecked = [origin for origin in origins if origin.needed_flow]
    tensors = tuple(dict.fromkeys(tensor for origin in unchecked for tensor in origin.tensors))
    modules = tuple(dict.fromkeys(module for origin in unchecked for module in origin.modules))
    facts = {"cause": "untraceable", "failure": failure, "modules": modules, "tensors": tensors}
    return Problem("layout", facts=facts | {"otherwise": as_it_is(tensors).named("**")})


def _problems(doubts: Iterable[Doubt], origins: Sequence[Origin]) -> Iterator[Problem]:
    """One problem for all the blocks that need the same rule, if its pattern would name no other module."""
    groups: dict[tuple[object, ...], dict[str, Doubt]] = {}
    for doubt in doubts:
        for module in doubt.origin.modules:
            key = (for_every_block(module), doubt.cause, repr(doubt.fix), repr(doubt.otherwise))
            groups.setdefault(key, {}).setdefault(module, doubt)
    if not groups:
        return
    all_modules = {module for origin in origins for module in origin.modules}
    for group in groups.values():
        first_module, first = next(iter(group.items()))
        pattern = for_every_block(first_module)
        if len(group) > 1 and all(name in group for name, _ in Pattern(pattern).select(all_modules)):
            yield first.problem(list(group), pattern)
        else:
            for module, doubt in group.items():
                yield doubt.problem([module], module)
