"""From the names of live PyTorch modules to the names that the rules know them by.

A trace has the live model's names, and the rules have the file's. These differ in three ways:

    in the trace             in the file    why
    _orig_mod.fc             fc             a wrapper, here torch.compile, adds a segment
    transformer.h.0.mlp      h.0.mlp        transformers puts a base model under a prefix, which a file may lack
    layers.0.mlp.fc1         anything       the user says so with names=
"""

from collections.abc import Mapping, Sequence

from fluximport.checkpoint.names import unwrapped
from fluximport.errors import RuleError
from fluximport.parity.align.links import Linker, ModuleLink, TracedModel
from fluximport.parity.recording import ROOT
from fluximport.patterns import is_plain, join, prefixes
from fluximport.rules.moves import Move
from fluximport.rules.rule import Rule
from fluximport.text import listing

_MOST_PREFIXES = 8


def link_modules(
    a: TracedModel, b: TracedModel, rules: Sequence[Rule], names: Mapping[str, str]
) -> tuple[list[ModuleLink], str]:
    """Link the modules of two traces. The result has a note too, if it took a change of prefix to link them."""
    linker = _RenamingLinker(a, b, rules, names)
    links = linker.links()
    layer_count = sum(a.is_layer(name) for name in a.names)
    if 2 * _linked_layers(links) >= layer_count:
        return links, ""

    # Most layers have no twin. A change of prefix is taken if it more than doubles their number, and beats all others.
    attempts = {}
    for prefix in _first_segments(a.names):
        attempts[f"without their prefix {prefix!r}"] = linker.links(drop=prefix)
    for prefix in _first_segments([*(rule.pattern.text for rule in rules), *b.names]):
        attempts[f"with the prefix {prefix!r} added"] = linker.links(add=prefix)
    counts = {change: _linked_layers(found) for change, found in attempts.items()}
    most = max(counts.values(), default=0)
    best = [change for change, count in counts.items() if count == most]
    if len(best) == 1 and most > 2 * _linked_layers(links):
        return attempts[best[0]], f"The first trace's names were read {best[0]}."
    return links, ""


class _RenamingLinker:
    """Links the modules of two traces, after applying the user's `names=` and a change of prefix to the first's."""

    def __init__(self, a: TracedModel, b: TracedModel, rules: Sequence[Rule], names: Mapping[str, str]) -> None:
        self._linker = Linker(a, b, rules)
        # An entry of `names` gives a module's twin if the second trace has such a module, and else a name in the file.
        self._given_twins = {name: twin for name, twin in names.items() if name in a.names and twin and b.find(twin)}
        longest_first = sorted(names, key=len, reverse=True)
        self._renames = [Move.of(old, names[old]) for old in longest_first]
        # A module that is registered under several names may go by any of them.
        self._spellings = {name: [name, *a.recording.module(name).aliases] for name in a.names}
        self._refuse_unused_renames()

    def links(self, *, drop: str = "", add: str = "") -> list[ModuleLink]:
        """Link each module by its first name, and those that are left by their second, and so on."""
        file_names = {name: self._file_name(name, drop, add) for name in self._spellings}
        links = self._linker.links(file_names, self._given_twins)
        most_spellings = max(map(len, self._spellings.values()), default=0)
        for number in range(1, most_spellings):
            linked = {link.a for link in links}
            by_alias = {
                name: self._file_name(spellings[number], drop, add)
                for name, spellings in self._spellings.items()
                if number < len(spellings) and name not in linked
            }
            links += [link for link in self._linker.links(by_alias, {}) if link.a in by_alias]
        return links

    def _file_name(self, name: str, drop: str, add: str) -> str:
        for rename in self._renames:
            if renamed := rename.move(name):
                return renamed[0]
        plain = unwrapped(f"{name}.").removeprefix(f"{drop}.").removesuffix(".")
        return join(add, plain)

    def _refuse_unused_renames(self) -> None:
        every_name = [spelling for spellings in self._spellings.values() for spelling in spellings]
        for rename in self._renames:
            if not any(rename.move(name) for name in every_name):
                modules = listing(list(self._spellings))
                raise RuleError(
                    f"names= has {rename.pattern.text!r}, which is not in the first trace. That has {modules}. "
                    "Correct the entry, or remove it."
                )


def _linked_layers(links: Sequence[ModuleLink]) -> int:
    return len({link.a for link in links if link.is_sure})


def _first_segments(names: Sequence[str]) -> list[str]:
    """The outermost modules that the names lie in: `encoder` for `encoder.fc`."""
    parents = (prefix for name in names if name != ROOT for prefix in prefixes(name))
    outermost = [prefix for prefix in parents if prefix and "." not in prefix and is_plain(prefix)]
    return list(dict.fromkeys(outermost))[:_MOST_PREFIXES]
