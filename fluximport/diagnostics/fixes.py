"""Finding the one change of prefix, or the one rule, that would make a failed import match.

If the file's `model.layers.0.fc.weight` is unused and the model's `layers/0/fc/kernel` is missing, the candidates are
`strip_prefix="model."`, `fx.rename("model", "")` and others. Each is tried by planning again, and the one that leaves
the fewest problems is offered.
"""

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fluximport.diagnostics.near_names import NearNames, differ_only_in_numbers
from fluximport.diagnostics.projections import separate_projections
from fluximport.diagnostics.shapes import DISCOVERY_HINT
from fluximport.patterns import for_every_block, is_index, is_plain, join, last_word
from fluximport.rules.engine.matching import Matching, Request
from fluximport.rules.engine.pipeline import match
from fluximport.rules.layers.attention import PROJECTIONS, attention
from fluximport.rules.model import spellings
from fluximport.rules.moves import rename, stack
from fluximport.rules.rule import Rule
from fluximport.text import listing

# Each candidate costs a whole planning run, so large checkpoints try fewer.
_TRIAL_TENSORS = 150_000
_MOST_TRIALS = 12


class _Fix(NamedTuple):
    text: str
    request: Request
    caveat: str = ""


def likely_fix(matching: Matching) -> str | None:
    """Try the likely fixes by planning again with each, and describe the best if it is worth having."""
    before = _faults(matching)
    # A fix must settle a quarter of the problems to be worth a mention.
    fewest, best = before * 3 // 4 + 1, None
    trials = min(_MOST_TRIALS, max(1, _TRIAL_TENSORS // max(1, len(matching.tensors))))
    for fix in itertools.islice(_fixes(matching), trials):
        trial = match(fix.request)
        # A rule that fails on a whole module also lowers the count, so a fix must fill more of the model.
        if (faults := _faults(trial)) < fewest and _filled(trial) > _filled(matching) and _is_safe(trial, matching):
            fewest, best = faults, fix
            if not faults:
                return f"{fix.text} makes everything match.{fix.caveat}"
    if best is None:
        return None
    return f"{best.text} settles {before - fewest} of the {before} problems.{best.caveat}"


def _faults(matching: Matching) -> int:
    return len(matching.errors) + len(matching.unused) + len(matching.missing)


def _filled(matching: Matching) -> int:
    return sum(leaf.slot is None or leaf.slot.shape == leaf.value.shape for leaf in matching.leaves)


def _is_safe(trial: Matching, matching: Matching) -> bool:
    """Whether the fix keeps every tensor that the model may yet need."""
    if len(trial.tensors) == len(matching.tensors):
        return True
    if trial.request.model is None:
        return not trial.unused
    kept = set(map(id, trial.tensors.values()))
    dropped = [tensor for tensor in matching.tensors.values() if id(tensor) not in kept]
    # A lone matrix of an embedding's shape is a head. If the model ties its own, dropping it hides any difference.
    matrices = [tensor.shape for tensor in dropped if tensor.ndim == 2]
    if len(matrices) == 1 and any(table.value.shape == matrices[0] for table in trial.embeddings()):
        return False
    sizes = {tensor.size for tensor in dropped}
    return not any(math.prod(slot.shape) in sizes for slot in trial.missing)


def _fixes(matching: Matching) -> Iterator[_Fix]:
    """The candidates, with the likeliest first."""
    request = matching.request
    prefixes = _common_prefixes(matching.unused)
    yield from _stripped_prefixes(request, prefixes[:2])

    bound = [matching.destination(name) for name in matching.unused]
    wanted = [spellings(slot.places[0])[-1] for slot in matching.missing]
    renames = list(_renames(matching, bound, wanted))
    yield from renames[:1]
    for rule in _attention_rules(matching):
        yield _Fix(f"Putting {rule.call.advice()} first", replace(request, rules=[rule, *request.rules]))
    yield from renames[1:]
    yield from _selections(request, prefixes)
    yield from _stacks(request, bound, wanted)


def _with_last_rule(request: Request, rule: Rule, caveat: str = "") -> _Fix:
    written = rule.call.advice()
    text = f"Moving {written} to the end" if rule in request.rules else f"Adding {written}"
    others = [other for other in request.rules if other != rule]
    return _Fix(text, replace(request, rules=[*others, rule]), caveat)


def _stripped_prefixes(request: Request, prefixes: Sequence[str]) -> Iterator[_Fix]:
    for prefix in prefixes:
        stripped = {name.removeprefix(f"{prefix}."): tensor for name, tensor in request.tensors.items()}
        if len(stripped) == len(request.tensors):
            text = f"Passing strip_prefix={prefix + '.'!r}"
            yield _Fix(text, replace(request, tensors=stripped, ties={}), _caveat_of_twins(request, prefix))


def _selections(request: Request, prefixes: Sequence[str]) -> Iterator[_Fix]:
    for prefix in prefixes:
        start = f"{prefix}."
        kept = {name.removeprefix(start): tensor for name, tensor in request.tensors.items() if name.startswith(start)}
        if left_out := [name for name in request.tensors if not name.startswith(start)]:
            caveat = f" It leaves out {listing(left_out, 3)}.{_caveat_of_twins(request, prefix)}"
            yield _Fix(f"Passing select={prefix!r}", replace(request, tensors=kept, ties={}), caveat)


def _caveat_of_twins(request: Request, prefix: str) -> str:
    """A file may hold a model twice, as a student and its teacher or as an average. A fix picks one blindly."""
    below = {
        name.removeprefix(f"{prefix}."): tensor.shape
        for name, tensor in request.tensors.items()
        if name.startswith(f"{prefix}.")
    }
    if not below:
        return ""
    ending = f".{next(iter(below))}"
    others = [name.removesuffix(ending) for name in request.tensors if name.endswith(ending)]

    def is_twin(other: str) -> bool:
        tensors = ((request.tensors.get(f"{other}.{name}"), shape) for name, shape in below.items())
        return other != prefix and all(tensor is not None and tensor.shape == shape for tensor, shape in tensors)

    if twins := [repr(other) for other in others if is_twin(other)]:
        return f" But {listing(twins, 3)} would fit just as well in place of {prefix!r}. {DISCOVERY_HINT}"
    return ""


def _renames(matching: Matching, bound: Sequence[str], wanted: Sequence[str]) -> Iterator[_Fix]:
    """`bound` has the paths that the unused tensors are bound for, and `wanted` those of the missing leaves."""
    near = NearNames(matching)
    for old, new in _prefix_pairs(bound, wanted)[:3]:
        # One head of a file may fit another of the model, so an unlike name is offered only for most of what is there.
        is_plausible = _are_alike(old, new) or _is_bulk(old, bound, len(matching.tensors))
        if is_plausible and not differ_only_in_numbers(old, new) and not near.are_separate_parts(old, new):
            caveat = _caveat_of_rename(old, new) or _caveat_of_twins(matching.request, old)
            yield _with_last_rule(matching.request, rename(old, new), caveat)


def _stacks(request: Request, bound: Sequence[str], wanted: Sequence[str]) -> Iterator[_Fix]:
    """Stacks of the list that has the most unused tensors, in its own place or under a prefix that is missing."""
    lists = Counter(parent for path in bound for parent in _before_first_index(path))
    for parent, _ in lists.most_common(1):
        for target in dict.fromkeys([parent, *_common_prefixes(wanted)[:2]]):
            yield _with_last_rule(request, stack(f"{parent}.{{i}}", target))


def _caveat_of_rename(old: str, new: str) -> str:
    """A file's `encoder` may fit a model's `decoder`, so a rename to another word is no more than a guess."""
    old_word, new_word = last_word(old), last_word(new)
    if old_word in new_word or new_word in old_word:
        return ""
    return (
        f" That is right only if the file's {old} is the model's {new}, which shapes cannot show. "
        "fx.discover_rules checks it against a run of the original."
    )


def _are_alike(old: str, new: str) -> bool:
    words = last_word(old), last_word(new)
    return not all(words) or difflib.SequenceMatcher(None, *words).ratio() >= 0.6


def _is_bulk(prefix: str, paths: Sequence[str], total: int) -> bool:
    """Whether the prefix holds numbered blocks, or half of the file."""
    below = [path.removeprefix(prefix) for path in paths if path.startswith(f"{prefix}.")]
    return 2 * len(below) >= total or any(is_index(segment) for path in below for segment in path.split("."))


def _attention_rules(matching: Matching) -> list[Rule]:
    """Rules for the first few kinds of attention module that have an unused weight."""
    # In a file that mixes layouts, a square projection that fits may still be the wrong way round.
    if matching.request.mixed_layouts or not any(set(PROJECTIONS) & set(slot.places[0]) for slot in matching.missing):
        return []
    entries, unused = matching.state.entries, set(matching.unused)
    layers = [n.removesuffix(".weight") for n in entries if n.endswith(".weight") and len(entries[n].shape) == 2]
    kinds = {
        (for_every_block(module), tuple(qkv), out): None
        for module, qkv, out in separate_projections(layers)
        if is_plain(module) and any(join(module, f"{layer}.weight") in unused for layer in (*qkv, out))
    }
    return [attention(pattern, qkv=list(qkv), out=out) for pattern, qkv, out in list(kinds)[:3]]


def _common_prefixes(names: Sequence[str]) -> list[str]:
    counts = Counter(
        ".".join(name.split(".")[:depth]) for name in names for depth in range(1, min(4, name.count(".") + 1))
    )
    return [prefix for prefix, _ in counts.most_common(4) if is_plain(prefix)]


def _before_first_index(path: str) -> list[str]:
    segments = path.split(".")
    parents = (".".join(segments[:at]) for at, segment in enumerate(segments) if at and is_index(segment))
    return [parent for parent in parents if is_plain(parent)][:1]


def _prefix_pairs(bound: Sequence[str], wanted: Sequence[str]) -> list[tuple[str, str]]:
    """The (old, new) prefixes under which most modules of the file and of the model have the same names."""

    def cuts(names: Sequence[str]) -> Iterator[tuple[str, str]]:
        for module in dict.fromkeys(name.rpartition(".")[0] for name in names):
            segments = module.split(".")
            yield from ((".".join(segments[:at]), ".".join(segments[at:])) for at in range(min(4, len(segments))))

    heads: dict[str, list[str]] = {}
    for head, tail in cuts(wanted):
        heads.setdefault(tail, []).append(head)
    counts = Counter((old, new) for old, tail in cuts(bound) for new in heads.get(tail, ())[:4] if old != new)
    return [pair for pair, _ in counts.most_common(8) if all(map(is_plain, pair))]
