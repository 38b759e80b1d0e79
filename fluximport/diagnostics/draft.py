"""Writing a first rules file for a checkpoint, from its names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fluximport.diagnostics.guesses import Guess, guess_layers
from fluximport.patterns import as_pattern, for_every_block
from fluximport.rules.edits import StateDict
from fluximport.rules.layers.layer_rule import Scope, TorchModule
from fluximport.rules.reparametrizations import find_parts
from fluximport.tensors import LazyTensor, is_floating

_LAST_WORD_AND_INDEX = re.compile(r"(?<![^.])[^.*]*[^.*\d][^.*]*(\.\d+)?$")
_HEADER = '''"""Rules for fluximport, drafted from names and shapes. Check each guess against the PyTorch model."""

import fluximport as fx

RULES = [
'''


def draft_rules(tensors: Mapping[str, LazyTensor]) -> str:
    """The source of a rules file that claims every tensor. Names from the file appear only as string literals."""
    state = StateDict({name: tensor for name, tensor in tensors.items() if not tensor.problem})
    absent = {
        name: Guess("skip", doubt="its values are not in the file") for name in tensors if name not in state.entries
    }
    for parts in list(find_parts(list(state.entries), state.entries)):
        # A layer rule merges the parts by itself, and the first has the shape of the whole.
        first, *_ = [state.entries.pop(name) for name in parts.entries]
        state.entries.setdefault(parts.name, first)
    scope = Scope(state.entries)
    modules = {name: TorchModule(scope, name) for name in sorted(state.modules(), key=len)}
    layers = guess_layers(modules)
    others = {
        name: _guess_tensor(name, value.tensor) for name, value in scope.values.items() if name not in scope.taken
    }
    weighted = [name for name, module in modules.items() if module.peek("weight") is not None]
    lines = [*_lines(absent, list(tensors)), *_lines(layers, weighted), *_lines(others, list(tensors))]
    return _HEADER + "".join(f"    {line}\n" for line in lines) + "]\n"


def _guess_tensor(name: str, tensor: LazyTensor) -> Guess:
    if not is_floating(tensor.dtype) or name.endswith(("inv_freq", "attn.bias", "masked_bias", "mask")):
        return Guess("param", doubt="perhaps a buffer; fx.skip it if the Flax model computes it")
    return Guess("param", doubt="copied as it is; add steps if its layout differs" if tensor.ndim > 1 else "")


class _Patterns(NamedTuple):
    """Patterns for one name, such as `blocks.3.mlp.0`."""

    anywhere: str | None
    """`**.mlp.0`, unless the name is all numbers."""
    every_index: str
    """`blocks.{i}.mlp.{j}`"""
    every_block: str
    """`blocks.{i}.mlp.0`"""
    literal: str

    @classmethod
    def of(cls, name: str) -> "_Patterns":
        # A pattern cannot spell its own special characters, so a wildcard stands for them.
        literal = ".".join(re.sub(r"[*{}]+", "*", segment) or "*" for segment in name.split(".")) if name else ""
        last = _LAST_WORD_AND_INDEX.search(literal)
        return cls(f"**.{last[0]}" if last else None, for_every_block(literal), as_pattern(literal), literal)

    def widest_first(self) -> list[str]:
        return [pattern for pattern in self if pattern is not None]


def _lines(guesses: Mapping[str, Guess], neighbours: list[str]) -> Iterator[str]:
    """The fewest rules that cover `guesses`, and none of `neighbours` that has another guess."""
    patterns = {name: _Patterns.of(name) for name in [*guesses, *neighbours]}
    rules_under: dict[str, set[str | None]] = defaultdict(set)
    lines_saved: dict[str, set[str]] = defaultdict(set)
    for name, own in patterns.items():
        rule = guesses[name].text("") if name in guesses else None
        for pattern in own.widest_first():
            rules_under[pattern].add(rule)
            lines_saved[pattern].add(own.every_index)

    def is_worthwhile(pattern: str) -> bool:
        # `**` hides where a layer is, so it must stand for at least three lines.
        return len(rules_under[pattern]) == 1 and (not pattern.startswith("**") or len(lines_saved[pattern]) >= 3)

    doubts: dict[tuple[str, str], str] = {}
    for name, guess in guesses.items():
        pattern = next(filter(is_worthwhile, patterns[name].widest_first()), patterns[name].literal)
        line = (pattern, guess.text(pattern))
        doubts[line] = doubts.get(line) or guess.doubt
    for (_, text), doubt in sorted(doubts.items(), key=lambda item: item[0][0]):
        yield f"{text},  # guess: {doubt}" if doubt else f"{text},"
