"""Stage 0: put this checkpoint's and this model's numbers into the rules that leave them open.

    linear("h.{-1}", to="head")                     ->  linear("h.12", to="head")        from the file's names
    rename("h.{i}", ["dense.{n}", "moe.{n}"])       ->  the same, with a place for each block of the model
    fresh("h.{i}.k", if_unused=True)                ->  fresh("h.10.k"), fresh("h.11.k")  from the data flow
    linear("q", layout=..., h=size("head") / 2)     ->  linear("q", layout=..., h=64)    from the data flow

The later stages see only plain rules.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fluximport.errors import Problem
from fluximport.patterns import FROM_END, is_index, is_plain
from fluximport.rules.building import build
from fluximport.rules.edits import Edit
from fluximport.rules.engine.matching import Request
from fluximport.rules.expectations import Expect
from fluximport.rules.layers.layer_rule import LayerRule
from fluximport.rules.model import Flow, Model, spellings
from fluximport.rules.moves import Fresh, Move, Moves, MoveToPlaces, fresh, places_in_order
from fluximport.rules.rule import Rule
from fluximport.rules.sizes import ModelSize
from fluximport.rules.values import Mismatch
from fluximport.text import format_shape, listing

_MEANINGS = {"head": "the size of an attention head", "channels": "the channels of a flattened feature map"}


def resolve(request: Request) -> tuple[Request, list[Problem]]:
    """The request with plain rules, and why any rule cannot be made plain or does not hold for this checkpoint."""
    # A size may depend on the leaf that its rule fills, so the names come first.
    for resolve_one in (_with_names, _with_sizes):
        request, problems = _for_each_rule(request, resolve_one)
        if problems:
            return request, problems
    expectations = [rule for rule in request.rules if isinstance(rule, Expect)]
    return request, [problem for rule in expectations for problem in rule.problems(request.tensors)]


def with_default_sizes(rules: Sequence[Rule]) -> list[Rule]:
    """The rules with each `fx.size` at its default, for a use that has no model. Those without one are left out."""
    plain = []
    for rule in rules:
        try:
            plain.append(build(rule.call, _default_number) if rule.holds_size else rule)
        except Mismatch:
            continue
    return plain


def _for_each_rule(
    request: Request, resolve_one: Callable[[Rule, Request], Sequence[Rule]]
) -> tuple[Request, list[Problem]]:
    rules: list[Rule] = []
    problems = []
    for rule in request.rules:
        try:
            rules += resolve_one(rule, request)
        except Mismatch as mismatch:
            facts = {"rule": repr(rule), "reason": str(mismatch)}
            problems.append(Problem("unsuited_rule", rule.pattern.text, facts=facts))
    return (request if problems or rules == request.rules else replace(request, rules=rules)), problems


def _with_names(rule: Rule, request: Request) -> Sequence[Rule]:
    if "{-" in rule.pattern.text:
        if not isinstance(rule, Edit | LayerRule | Expect):
            raise Mismatch("only a pattern for the checkpoint's names can count from the end.")
        call = rule.call
        return [build(replace(call, arguments=_counted_from_end(call.arguments, request.tensors)))]
    if isinstance(rule, MoveToPlaces):
        if request.model is None:
            raise Mismatch("only the model shows how many blocks each target takes, so pass it as like=.")
        later = Moves(request.rules[request.rules.index(rule) + 1 :])
        return [replace(rule, places=tuple(places_in_order(rule.targets, later, request.model)))]
    if isinstance(rule, Fresh) and rule.if_unused:
        return list(_fresh_where_unused(rule, request.model))
    return [rule]


def _counted_from_end(argument: Any, tensors: Mapping[str, object]) -> Any:
    """The argument, with the file's n-th highest number for each `{-n}` in it. A list that is too short keeps it."""
    if isinstance(argument, list | tuple):
        return type(argument)(_counted_from_end(item, tensors) for item in argument)
    while isinstance(argument, str) and (field := FROM_END.search(argument)):
        before = argument[: field.start()]
        if not is_plain(before.removesuffix(".")):
            raise Mismatch(f"the name before {field[0]} must have no wildcard and no capture.")
        children = {name.removeprefix(before).partition(".")[0] for name in tensors if name.startswith(before)}
        numbers = sorted(int(child) for child in children if is_index(child))
        if len(numbers) < int(field[1]):
            break
        argument = f"{before}{numbers[-int(field[1])]}{argument[field.end() :]}"
    return argument


def _fresh_where_unused(rule: Fresh, model: Model | None) -> Iterator[Rule]:
    flow = _traced_flow(model)
    if model is None or flow is None:
        raise Mismatch("only the data flow shows which leaves are unused, so pass like=fx.blueprint(model, example).")
    for slot in model.slots:
        names = (name for place in slot.places for name in spellings(place))
        if slot not in flow.uses and any(rule.pattern.match_start(name) for name in names):
            yield fresh(".".join(slot.places[0]))


def _with_sizes(rule: Rule, request: Request) -> Sequence[Rule]:
    # A list may have thousands of moves, and none of them takes a size.
    if isinstance(rule, Move) or not rule.holds_size:
        return [rule]
    return [build(rule.call, partial(_number, rule=rule, request=request))]


def _number(size: ModelSize, rule: Rule, request: Request) -> float:
    meaning = _MEANINGS[size.name]
    flow = _traced_flow(request.model)
    found = set()
    if flow is not None:
        found = set(flow.head_sizes) if size.name == "head" else _channel_counts(rule, request, flow)
    if len(found) > 1:
        raise Mismatch(f"the model has {listing(list(map(str, sorted(found))))} for {meaning}. Write the number.")
    if found:
        return size.number(found.pop())
    advice = f"Only the model's data flow shows {meaning}, so pass like=fx.blueprint(model, example)."
    if size.default is None:
        raise Mismatch(f"the size has no default. {advice}")
    for name, shape in size.shapes:
        if name not in request.tensors or tuple(request.tensors[name].shape) != shape:
            raise Mismatch(f"the default is for a checkpoint in which {name} is {format_shape(shape)}. {advice}")
    return size.number(size.default)


def _default_number(size: ModelSize) -> float:
    if size.default is None:
        raise Mismatch("the size has no default.")
    return size.number(size.default)


def _traced_flow(model: Model | None) -> Flow | None:
    return model.flow if model and model.flow and model.flow.uses else None


def _channel_counts(rule: Rule, request: Request, flow: Flow) -> set[int]:
    """The channels of the maps that the rule's leaves meet. If the file's names lead to no leaf, those of all maps."""
    slots = []
    if isinstance(rule, LayerRule) and request.model:
        paths = filter(None, map(rule.leaf_for, request.tensors))
        slots = [slot for path in paths for slot, _ in request.model.slots_at(request.moves.follow(path).path)]
    return {count for slot in slots or flow.uses for count in flow.flattened_channels(slot)}
