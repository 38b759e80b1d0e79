"""Problems put into words: one error that fits a screen or two.

The modules that search for advice are imported where they are used, so that an import with no problem loads none.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fluximport.errors import Problem, ProblemKind, RuleError, warn
from fluximport.name_groups import fold, folded_name
from fluximport.rules.calls import Call
from fluximport.rules.engine.agreement import are_equal
from fluximport.rules.engine.matching import Matching
from fluximport.rules.model import Slot
from fluximport.rules.values import Value
from fluximport.text import format_shape, listing, printable

FOR_UNUSED = "Claim them with a rule, fx.skip them, or pass unused='ignore'"
_MOST_LINES = 10
_LONGEST_LINE = 1000
_WORDING: Mapping[ProblemKind, str] = {
    "unused": "{source} {shape}",
    "missing": "{target} {shape}",
    "shape": "{source} {stored}{becomes} but {target} is {wanted}.",
    "unsuited_rule": "{source}: under {rule}, {reason}",
    "unsuited_leaf": "{target}: {reason}",
    "dtype": "{target} is {wanted}, and the file holds {stored}. A cast would lose its fraction or its imaginary part: "
    "convert it with fx.apply.",
    "abstract_leaf": "{target} is not imported, and like= has only its shape, so it would be left abstract. "
    "Pass real arrays, an fx.blueprint, or a function that builds the module.",
    "layout": "{source}: {reason}",
    "collision": "{target} is the target of more than one source: {sources}. Skip or move all but one. "
    "For numbered blocks, keep the index in the target, or use fx.stack.",
    "stack_gap": "{target}: {rule} has a gap: index {index} is missing. If only some blocks have this tensor, "
    "move it out with fx.rename before the stack. If the numbers rightly start later, pass the model as like=.",
    "leaf_and_subtree": "{target} is both a leaf and a subtree. Move one with to= or fx.rename.",
    "empty_target": "{source} is moved to the empty path, and a leaf needs a name.",
    "ambiguous_target": "{target} could be any of {choices}. Name one with to= or fx.rename.",
    "fresh_without_model": "{rule} keeps the initial values of like=, and none was given. Or use fx.skip.",
    "dropped_by_fresh": "{source} would be dropped, as the model shares {target} with a fresh layer. "
    "Narrow that fx.fresh to keep it, or add {fresh} to drop it.",
    "unturned_weight": "{source} is renamed to 'kernel', which would copy it in PyTorch's layout. "
    "Drop that rename: a layer's rule, written or inferred, renames its weight as it rearranges it.",
    "lost_scale": "{source} is unused, and may hold the scale of the {dtype} tensor {codes}. Import it too, or pass "
    "dequantize=True if a config.json describes it. To drop it all the same, fx.skip it.",
    "lost_statistics": "{source} {shape} has no leaf, and PyTorch normalises with it in eval mode, in an instance norm "
    "too. The model needs a BatchNorm that uses running averages there, and fx.batch_norm unless rules are inferred. "
    "To drop it all the same, fx.skip it.",
    "packed": "{source} is quantized, and stored as {tensors}. Pass dequantize=True to read it as a dense weight.",
    "unmatched_rule": "{rule}",
    "idle_rule": "{rule} {effect}. Correct it, or remove it.",
    "kept_head": "{target} would keep its initial values. If it is tied to the embedding, add {fix}. "
    "If not, add {otherwise}.",
}


def words(problem: Problem) -> str:
    """What is wrong, without the advice that takes a search."""
    facts = dict(problem.facts)
    if problem.kind == "shape" and "stored" not in facts:
        found, wanted = format_shape(facts["shape"]), format_shape(facts["wanted"])
        return f"{problem.source} is {found} in the file and {wanted} in the model."
    if problem.kind == "shape":
        facts["becomes"] = "" if facts["stored"] == facts["shape"] else f" becomes {format_shape(facts['shape'])},"
    if problem.kind == "idle_rule":
        facts["effect"] = _idle_effect(problem)
    if problem.kind == "dropped_by_fresh":
        facts["fresh"] = Call.of("fresh", facts["path"]).advice()
    facts = {key: _fact_in_words(value) for key, value in facts.items()}
    facts["rule"] = facts.get("rule") or "inference"
    names = {"source": problem.source or "(top level)", "target": problem.target or "the model"}
    return _WORDING[problem.kind].format_map(facts | names)


def _fact_in_words(value: object) -> object:
    """Names and shapes as a sentence shows them. Any other fact is left to `str`."""
    if not isinstance(value, tuple | list):
        return value
    return listing(value) if value and isinstance(value[0], str) else format_shape(value)


def _with_reason(problem: Problem) -> Problem:
    """A problem that has a `cause` gets the words for it, as the fact `reason`."""
    if "cause" not in problem.facts:
        return problem
    from fluximport.diagnostics import layouts, reasons

    return layouts.with_reason(problem) if problem.kind == "layout" else reasons.with_reason(problem)


def _idle_effect(problem: Problem) -> str:
    if "tensors" in problem.facts:
        names = listing([repr(name) for name in problem.facts["tensors"]])
        return f"matched no tensor called {names}, so its steps would be left out"
    if problem.source is not None:
        return (
            f"matched nothing, and {problem.source} was inferred instead. A layer rule sees the names of the file "
            "after select= and strip_prefix=, and before any rename"
        )
    return "matched no leaf of the model. It takes the dotted path of a Flax module or leaf"


def lines(problems: Iterable[Problem], advise: Callable[[Problem], str] = lambda problem: "") -> list[str]:
    """A line for each of the first groups of problems that differ only in their indices."""
    groups = fold({words(problem): problem for problem in problems}.items(), lambda item: item[0])
    shown = []
    given: set[str] = set()
    for group in groups[:_MOST_LINES]:
        text, first = group[0]
        alike, advice = _alike([problem for _, problem in group]), advise(first)
        if first.kind != "shape":
            line = text + alike + advice
        elif advice in given:
            line = text + alike
        else:
            line = text + advice + alike
        given.add(advice)
        shown.append(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]} ...")
    if rest := sum(map(len, groups[_MOST_LINES:])):
        shown.append(f"and {rest} more, which `problems` lists on the error or the plan")
    return shown


def _alike(group: Sequence[Problem]) -> str:
    """A note that one line stands for all of these problems."""
    if len(group) == 1:
        return ""
    # The wording starts with the name that it is about.
    is_about_source = _WORDING[group[0].kind].startswith("{source}")
    names = [problem.source if is_about_source else problem.target for problem in group]
    return f" [{len(group)} alike: {folded_name(name or '' for name in names)}]"


def rule_error(heading: str, sections: Mapping[str, Sequence[str]], problems: Iterable[Problem] = ()) -> RuleError:
    """An error with a list under each title. A section with no items is left out."""
    text = [heading]
    for title, items in sections.items():
        if items:
            text += ["", *([title] if title else []), *(f"  - {item}" for item in items)]
    return RuleError("\n".join(map(printable, text)), problems=problems)


def error_of(heading: str, problems: Sequence[Problem]) -> RuleError:
    """An error for problems that need no advice beyond their own words."""
    problems = [_with_reason(problem) for problem in problems]
    return rule_error(heading, {"": lines(problems)}, problems)


def check(
    matching: Matching,
    heading: str,
    *,
    unused: Iterable[str],
    missing: Iterable[Slot],
    others: Sequence[Problem] = (),
    is_export: bool = False,
    for_unused: str = FOR_UNUSED,
    for_missing: str = "Fill them with a rule, or keep the model's initial values with fx.fresh or missing='keep'",
) -> None:
    """Raise the error for a matching, if one is due. `unused` and `missing` are those that count against it."""
    sources, targets = set(unused), {slot.path for slot in missing}
    errors = [*matching.errors, *others]
    if matching.unmatched_rules and matching.request.infer:
        from fluximport.diagnostics.near_names import NearNames

        errors += NearNames(matching).misspelt_rules()
    if not (errors or sources or targets):
        return
    faults = _Faults(
        errors=[_with_reason(problem) for problem in errors],
        unused=[problem for problem in _of_kind(matching.problems, "unused") if problem.source in sources],
        missing=[problem for problem in _of_kind(matching.problems, "missing") if problem.target in targets],
    )
    if packed := _of_kind(faults.errors, "packed"):
        # What a quantized file lacks or has to spare follows from that one cause.
        sections = {"": lines(packed)}
    else:
        sections = _advised_sections(matching, faults, is_export, for_unused, for_missing)
    unmatched = _of_kind(matching.problems, "unmatched_rule")
    raise rule_error(heading, sections, [*faults.errors, *faults.unused, *faults.missing, *unmatched])


class _Faults(NamedTuple):
    """The problems that count against a matching, by the sections of the message."""

    errors: list[Problem]
    unused: list[Problem]
    missing: list[Problem]


def _of_kind(problems: Iterable[Problem], kind: ProblemKind) -> list[Problem]:
    return [problem for problem in problems if problem.kind == kind]


def _advised_sections(
    matching: Matching, faults: _Faults, is_export: bool, for_unused: str, for_missing: str
) -> dict[str, list[str]]:
    from fluximport.diagnostics.advice import Advice
    from fluximport.diagnostics.fixes import likely_fix

    advice = Advice(matching, is_export=is_export)
    fix = likely_fix(matching) if faults.unused or faults.missing else None
    return {
        "Likely fix:": [fix] if fix else [],
        "These do not fit:": lines(faults.errors, advice.about),
        f"Unused tensors ({len(faults.unused)}). {for_unused}:": lines(faults.unused, advice.about),
        f"Missing from the file ({len(faults.missing)}). {for_missing}:": lines(faults.missing, advice.about),
        "Rules that matched nothing:": unmatched_lines(matching),
    }


def unmatched_lines(matching: Matching) -> list[str]:
    """A line for each of the first rules that matched nothing, with the name that it nearly matches."""
    from fluximport.diagnostics.near_names import NearNames

    rules, near = matching.unmatched_rules, NearNames(matching)
    shown = [
        f"{rule!r}. The nearest name is {name}." if (name := near.for_rule(rule)) else repr(rule)
        for rule in rules[:_MOST_LINES]
    ]
    if len(rules) > len(shown):
        shown.append(f"and {len(rules) - len(shown)} more")
    return shown


def check_agreement(pairs: Iterable[tuple[Value, Value]]) -> None:
    """Raise an error if two values that stand for one parameter differ. This reads them."""
    faults = [
        f"{listing(first.sources())} and {listing(second.sources())} are one shared parameter in the model, "
        "and their values differ in the file. Give the model two parameters, or fx.skip the one not wanted."
        for first, second in pairs
        if not are_equal(first.tensor, second.tensor)
    ]
    if faults:
        raise RuleError("\n".join(faults))


def report_warnings(matching: Matching, source: str, *, warn_of_unused: bool) -> None:
    """Warn of the tensors of `source` that are unused, if the caller asked for that."""
    if warn_of_unused and matching.unused:
        names = listing([folded_name(group) for group in fold(matching.unused, str)], 20)
        warn(printable(f"{source} has {len(matching.unused)} unused tensors: {names}"))
