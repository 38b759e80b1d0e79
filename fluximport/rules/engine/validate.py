"""Stage 6: account for every tensor and every leaf, and run the checks against a silently wrong weight."""

from collections.abc import Iterator, Sequence

from fluximport.errors import Problem
from fluximport.rules.edits import StateDict
from fluximport.rules.engine.assemble import Assembled
from fluximport.rules.engine.dropped_parts import lost_scales, lost_statistics, packed_weights
from fluximport.rules.engine.edit import Edited
from fluximport.rules.engine.matching import Leaf, Matching, Request
from fluximport.rules.expectations import Expect, ExpectOfModel
from fluximport.rules.moves import Fresh
from fluximport.rules.rule import Rule
from fluximport.rules.values import Value


def validate(request: Request, edited: Edited, assembled: Assembled) -> Matching:
    """The finished matching, with the problems of every stage."""
    state, leaves, unplaced = edited.state, assembled.leaves, assembled.unplaced
    unused, spare_ties = _unused(state, assembled.used - unplaced.keys())
    slots = request.model.slots if request.model else ()
    missing = [slot for slot in slots if slot.required and slot not in assembled.settled]
    expectations = [rule for rule in request.rules if isinstance(rule, ExpectOfModel)]
    matched = {*edited.matched, *assembled.matched, *expectations}
    unmatched = [rule for rule in request.rules if rule not in matched and not isinstance(rule, Expect)]
    problems = [
        *(problem for rule in expectations for problem in rule.problems(request.model)),
        *edited.problems,
        *assembled.problems,
        *_idle_fresh_rules(request, unmatched),
        *_subtree_clashes(leaves),
        *_wrong_shapes(state, leaves),
        *_layout_problems(request, leaves),
        *_unused_problems(request, state, assembled, unused),
        *(Problem("missing", target=slot.path, facts={"shape": slot.shape}) for slot in missing),
        *(Problem("unmatched_rule", facts={"rule": repr(rule)}) for rule in unmatched),
    ]
    must_agree = assembled.must_agree + spare_ties
    return Matching(request, state, leaves, must_agree, unused, missing, unmatched, unplaced, problems)


def _unused(state: StateDict, used: set[str]) -> tuple[list[str], list[tuple[Value, Value]]]:
    """The unused entries. One that is tied to a used one is not among them, but must equal that one."""
    entries, must_agree = state.entries, []
    pairs = [way for pair in state.ties for way in (pair, pair[::-1]) if way[0] in entries]
    # Ties form chains, so each round may account for more.
    while spares := {spare: twin for spare, twin in pairs if spare not in used and twin in used}:
        used = used | spares.keys()
        must_agree += [(entries[spare], entries[twin]) for spare, twin in spares.items()]
    return [name for name in entries if name not in used and name not in state.optional], must_agree


def _unused_problems(request: Request, state: StateDict, assembled: Assembled, unused: Sequence[str]) -> list[Problem]:
    """A problem for each unused entry, after those for the weights that would be wrong without one."""
    problems = list(packed_weights(request, state, assembled.leaves, unused))
    if not problems:
        problems += lost_scales(state, assembled.leaves, unused)
    statistics = {problem.source: problem for problem in lost_statistics(request, state, unused)}
    for name in unused:
        if name in statistics:
            problems.append(statistics[name])
        else:
            problems.append(Problem("unused", name, assembled.unplaced.get(name), {"shape": state.entries[name].shape}))
    return problems


def _idle_fresh_rules(request: Request, unmatched: Sequence[Rule]) -> list[Problem]:
    """A misspelt `fresh` would leave the file's weights in a layer that was meant to start anew."""
    if request.model is None:
        return []
    return [Problem("idle_rule", facts={"rule": repr(rule)}) for rule in unmatched if isinstance(rule, Fresh)]


def _layout_problems(request: Request, leaves: Sequence[Leaf]) -> list[Problem]:
    # With no layers and no data flow to go by, only convolutions and nested stacks can raise a doubt.
    if not request.infer and not any(map(_is_kernel_or_nested_stack, leaves)):
        return []
    from fluximport.rules.engine.layouts import layout_problems  # Not loaded by the imports that return above.

    return layout_problems(request, leaves)


def _is_kernel_or_nested_stack(leaf: Leaf) -> bool:
    stacks = len(leaf.positions)
    if stacks > 1:
        return True
    return len(leaf.value.shape) - stacks > 2 and leaf.value.entries()[0].endswith("weight")


def _subtree_clashes(leaves: Sequence[Leaf]) -> Iterator[Problem]:
    # Only a branch that is named like some leaf can clash, and most trees have none.
    leaf_names = {leaf.keys[-1] for leaf in leaves if leaf.keys}
    suspects = [leaf.keys for leaf in leaves if leaf.slot is None and not leaf_names.isdisjoint(leaf.keys[:-1])]
    branches = {keys[:end] for keys in suspects for end in range(1, len(keys))}
    clashing = [leaf for leaf in leaves if leaf.keys in branches] if branches else []
    return (Problem("leaf_and_subtree", leaf.value.entries()[0], leaf.path) for leaf in clashing)


def _wrong_shapes(state: StateDict, leaves: Sequence[Leaf]) -> Iterator[Problem]:
    for leaf in leaves:
        if leaf.slot is None:
            continue
        for value in (leaf.value, *leaf.twins):
            if value.shape != leaf.slot.shape:
                name = value.entries()[0]
                facts = {"stored": state.entries[name].shape, "shape": value.shape, "wanted": leaf.slot.shape}
                yield Problem("shape", name, leaf.path, facts)
