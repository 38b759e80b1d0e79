"""Writing a first rules file for a checkpoint, from its names and shapes."""

import re
from collections.abc import Iterator, Mapping

from fluximport.diagnostics.guesses import Guess, guess_layers
from fluximport.patterns import as_pattern, for_every_block
from fluximport.rules.calls import Call
from fluximport.rules.edits import StateDict
from fluximport.rules.layers.layer_rule import Scope, TorchModule
from fluximport.rules.reparametrizations import find_parts
from fluximport.tensors import LazyTensor, is_floating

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


def _patterns(name: str) -> list[str]:
    """Patterns for `name`, from the widest to the narrowest."""
    # A pattern cannot spell its own special characters, so a wildcard stands for them.
    literal = ".".join(re.sub(r"[*{}]+", "*", segment) or "*" for segment in name.split(".")) if name else ""
    last = re.search(r"(?<![^.])[^.*]*[^.*\d][^.*]*(\.\d+)?$", literal)
    by_last = [f"**.{last[0]}"] if last else []
    return [*by_last, for_every_block(literal), as_pattern(literal), literal]


def _lines(guesses: Mapping[str, Guess], neighbours: list[str]) -> Iterator[str]:
    """The fewest rules that cover `guesses`, and none of `neighbours` that has another guess."""
    found: dict[str, set[str | None]] = {}
    folded: dict[str, set[str]] = {}
    for name in dict.fromkeys([*guesses, *neighbours]):
        patterns = _patterns(name)
        for pattern in patterns:
            found.setdefault(pattern, set()).add(repr(_call(guesses[name])) if name in guesses else None)
            folded.setdefault(pattern, set()).add(patterns[-3])
    chosen: dict[tuple[str, str], str] = {}
    for name, guess in guesses.items():
        patterns = _patterns(name)
        # `**` hides where a layer is, so it must save at least two lines.
        worthwhile = (p for p in patterns if len(found[p]) == 1 and (p[:2] != "**" or len(folded[p]) > 2))
        pattern = next(worthwhile, patterns[-1])
        key = (pattern, _call(guess).named(pattern).text())
        chosen[key] = chosen.get(key) or guess.doubt
    for (_, text), doubt in sorted(chosen.items(), key=lambda item: item[0][0]):
        yield f"{text},  # guess: {doubt}" if doubt else f"{text},"


def _call(guess: Guess) -> Call:
    return Call(guess.rule, (), guess.options)
