"""Finding the one change of prefix, or the one rule, that would make a failed import match."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fluximport.rules.engine.matching import Matching
from fluximport.rules.layers.attention import attention
from fluximport.rules.layers.projections import separate_projections
from fluximport.rules.model import spellings
from fluximport.rules.moves import is_index, rename, stack
from fluximport.rules.patterns import for_every_block, is_plain, join
from fluximport.rules.rule import Rule

# Each candidate costs a whole planning run, so large checkpoints try fewer.
_TRIAL_TENSORS = 150_000
_MOST_TRIALS = 12


def likely_fix(matching: Matching) -> str | None:
    """Try the likely fixes by planning again with each, and describe the best if it is worth having."""
    before = _faults(matching)
    best, advice = before * 3 // 4 + 1, None
    trials = min(_MOST_TRIALS, max(1, _TRIAL_TENSORS // max(1, len(matching.tensors))))
    for (text, trial), _ in zip(_trials(matching), range(trials), strict=False):
        if (faults := _faults(trial)) < best:
            best, advice = faults, text
        if best == 0:
            return f"{advice} makes everything match."
    return advice and f"{advice} settles {before - best} of the {before} problems."


def _faults(matching: Matching) -> int:
    wrong = sum(leaf.slot is not None and leaf.slot.shape != leaf.value.shape for leaf in matching.leaves)
    return wrong + len(matching.unused) + len(matching.missing) + len(matching.problems.errors)


def _trials(matching: Matching) -> Iterator[tuple[str, Matching]]:
    def planned(rules: Sequence[Rule]) -> Matching:
        return Matching(matching.tensors, rules, matching.model, infer=matching.infer, ties=matching.file_ties)

    def with_rule(rule: Rule) -> tuple[str, Matching]:
        others = [other for other in matching.rules if repr(other) != repr(rule)]
        text = f"Adding fx.{rule!r}" if len(others) == len(matching.rules) else f"Moving fx.{rule!r} to the end"
        return text, planned([*others, rule])

    for rule in _attention_rules(matching):
        yield f"Putting fx.{rule!r} first", planned([rule, *matching.rules])
    bound = [matching.destination(name) for name in matching.unused]
    wanted = [spellings(slot.places[0])[-1] for slot in matching.missing]
    for prefix in _common_prefixes(matching.unused)[:2]:
        stripped = {name.removeprefix(f"{prefix}."): tensor for name, tensor in matching.tensors.items()}
        if len(stripped) == len(matching.tensors):
            trial = Matching(stripped, matching.rules, matching.model, infer=matching.infer, ties={})
            yield f"Passing strip_prefix={prefix + '.'!r}", trial
    for old, new in _prefix_pairs(bound, wanted)[:3]:
        yield with_rule(rename(old, new))
    for prefix in _common_prefixes(matching.unused):
        kept = {n.removeprefix(f"{prefix}."): t for n, t in matching.tensors.items() if n.startswith(f"{prefix}.")}
        trial = Matching(kept, matching.rules, matching.model, infer=matching.infer, ties={})
        # Dropping tensors always lowers the count, so this must also fill more of the model.
        if len(trial.leaves) > len(matching.leaves) and len(kept) < len(matching.tensors):
            yield f"Passing select={prefix!r}", trial
    indexed = Counter(parent for path in bound for parent in _before_first_index(path))
    for parent, _ in indexed.most_common(1):
        for target in dict.fromkeys([parent, *_common_prefixes(wanted)[:2]]):
            yield with_rule(stack(f"{parent}.{{i}}", target))


def _attention_rules(matching: Matching) -> list[Rule]:
    """Rules for the first few kinds of attention module that have an unused weight."""
    entries, unused = matching.state.entries, set(matching.unused)
    layers = [n.removesuffix(".weight") for n in entries if n.endswith(".weight") and len(entries[n].shape) == 2]
    kinds = {
        (for_every_block(module), tuple(qkv), out): None
        for module, qkv, out in separate_projections(layers if matching.model else [])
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
