"""From the names of live PyTorch modules to the names that the rules know them by."""

from collections.abc import Mapping, Sequence

from fluximport.checkpoint.names import unwrapped
from fluximport.errors import warn
from fluximport.parity.align.links import Linker, ModuleLink, TracedModel
from fluximport.parity.recording import ROOT
from fluximport.patterns import is_plain, join, prefixes
from fluximport.rules.moves import Move
from fluximport.rules.rule import Rule
from fluximport.text import listing


def link_modules(
    a: TracedModel, b: TracedModel, rules: Sequence[Rule], names: Mapping[str, str]
) -> tuple[list[ModuleLink], str]:
    """The links, and a note if it took a change of prefix to find them."""
    linker = Linker(a, b, rules)
    pairs = {name: twin for name, twin in names.items() if name in a.names and twin and b.find(twin)}
    moves = [Move.of(old, names[old]) for old in sorted(names, key=len, reverse=True)]
    spellings = {name: [name, *a.recording.module(name).aliases] for name in a.names}
    for move in moves:
        if not any(move.move(spelling) for group in spellings.values() for spelling in group):
            warn(f"names= has {move.pattern.text!r}, which is not in the first trace. That has {listing(a.names)}.")

    def attempt(drop: str = "", add: str = "") -> list[ModuleLink]:
        def file_name(name: str) -> str:
            moved = next((found[0] for move in moves if (found := move.move(name))), None)
            plain = unwrapped(f"{name}.").removeprefix(f"{drop}.").removesuffix(".")
            return join(add, plain) if moved is None else moved

        links = linker.links({name: file_name(name) for name in a.names}, pairs)
        # A module that is registered under several names may go by any of them.
        for turn in range(1, max(map(len, spellings.values()), default=0)):
            linked = {link.a for link in links}
            others = {n: file_name(group[turn]) for n, group in spellings.items() if group[turn:] and n not in linked}
            links += [link for link in linker.links(others, {}) if link.a in others]
        return links

    links, note = attempt(), ""
    if 2 * _layers(links) < sum(map(a.is_layer, a.names)):
        # transformers puts a base model under a prefix such as `transformer`, which its files may or may not have.
        ours = _first_segments(a.names)
        theirs = _first_segments([*(rule.pattern.text for rule in rules), *b.names])
        attempts = [(attempt(drop=prefix), f"without their prefix {prefix!r}") for prefix in ours]
        attempts += [(attempt(add=prefix), f"with the prefix {prefix!r} added") for prefix in theirs]
        attempts.sort(key=lambda found: -_layers(found[0]))
        counts = [_layers(found) for found, _ in attempts] + [0, 0]
        if counts[0] > max(2 * _layers(links), counts[1]):
            links, note = attempts[0][0], f"The first trace's names were read {attempts[0][1]}."
    return links, note


def _layers(links: Sequence[ModuleLink]) -> int:
    return len({link.a for link in links if link.is_sure})


def _first_segments(names: Sequence[str], most: int = 8) -> list[str]:
    parents = (prefix for name in names if name != ROOT for prefix in prefixes(name))
    return list(dict.fromkeys(prefix for prefix in parents if prefix and "." not in prefix and is_plain(prefix)))[:most]
