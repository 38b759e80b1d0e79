"""Writing a first rules file for a checkpoint, from its names and shapes."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fluximport.rules.edits import WEIGHT_NORM_SPELLINGS, StateDict
from fluximport.rules.layers.layer_rule import Module, Scope
from fluximport.rules.layers.projections import separate_projections
from fluximport.rules.layers.recurrent import cells_of, gate_count
from fluximport.rules.model import suggests_flatten
from fluximport.rules.patterns import as_pattern, for_every_block, join
from fluximport.rules.problems import Problems
from fluximport.tensors import LazyTensor, is_floating

_EMBEDDING = re.compile(r"emb|wte|wpe|^shared$|^tok|attention_bias|lookup", re.IGNORECASE)
_TRANSPOSED = re.compile(r"deconv|transpos|conv_?t(?![a-z])|convtr|(?<![a-z])up", re.IGNORECASE)
_USUAL_HEAD_SIZE = 64
_HEADER = '''"""Rules for fluximport, drafted from names and shapes. Check each guess against the PyTorch model."""

import fluximport as fx

RULES = [
'''


class _Guess(NamedTuple):
    rule: str
    options: str = ""
    doubt: str = ""


def draft_rules(tensors: Mapping[str, LazyTensor]) -> str:
    """The source of a rules file that claims every tensor. Names from the file appear only as string literals."""
    state = StateDict({name: tensor for name, tensor in tensors.items() if not tensor.problem})
    scope = Scope(dict(state.entries), set(), None, Problems())
    modules = [Module(scope, name) for name in state.modules()]
    absent = {
        name: _Guess("skip", doubt="its values are not in the file") for name in tensors if name not in scope.values
    }
    merged = {module.name: _Guess("weight_norm") for module in modules if _merge_weight_norm(module)}
    mixed = any(_is_in_out(module) for module in modules)
    layers = {}
    for module in sorted(modules, key=lambda module: len(module.name)):
        if guess := _guess_layer(module, mixed):
            layers[module.name] = guess
    layers |= _after_flatten([module for module in modules if module.name in layers], layers)
    layers |= _queries(layers)
    others = {
        name: _guess_tensor(name, value.tensor) for name, value in scope.values.items() if name not in scope.taken
    }
    weighted = [module.name for module in modules if module.peek("weight") is not None]
    lines = [
        *_lines(absent, list(tensors)),
        *_lines(merged, []),
        *_lines(layers, weighted),
        *_lines(others, list(tensors)),
    ]
    return _HEADER + "".join(f"    {line}\n" for line in lines) + "]\n"


def _merge_weight_norm(module: Module) -> bool:
    for direction, length in WEIGHT_NORM_SPELLINGS:
        if module.peek(length) is not None and (value := module.take(direction)) is not None:
            module.take(length)
            module.scope.values[join(module.name, "weight")] = value
            return True
    return False


def _shapes(module: Module) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    weight, bias = module.peek("weight"), module.peek("bias")
    return weight.shape if weight else (), bias.shape if bias else None


def _is_in_out(module: Module) -> bool:
    weight, bias = _shapes(module)
    return len(weight) == 2 and bias == weight[1:] != weight[:1]


def _guess_layer(module: Module, mixed: bool) -> _Guess | None:
    if rule := {4: "lstm", 3: "gru"}.get(gate_count(module) or 0):
        if module.peek("weight_hr_l0") is not None:
            return None
        for cell in cells_of(module):
            for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
                module.take(name + cell.suffix)
        return _Guess(rule)
    if (query := module.peek("in_proj_weight") or module.peek("q_proj_weight")) and len(query.shape) == 2:
        for layer in ("in_proj_", "q_proj_", "k_proj_", "v_proj_", "out_proj."):
            module.take(f"{layer}weight")
            module.take(f"{layer}bias")
        heads = 1 if query.shape[1] % _USUAL_HEAD_SIZE else query.shape[1] // _USUAL_HEAD_SIZE
        return _Guess("attention", f", heads={heads}", "no shape gives the number of heads")
    guess = _guess_weighted(module, mixed) if join(module.name, "weight") not in module.scope.taken else None
    if module.peek("running_mean") is not None and (guess is None or guess.rule == "norm"):
        guess = _Guess("batch_norm")
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            module.take(name)
    if guess is not None:
        module.take("weight")
        module.take("bias")
    return guess


def _guess_weighted(module: Module, mixed: bool) -> _Guess | None:
    weight, bias = _shapes(module)
    last = next((segment for segment in reversed(module.name.split(".")) if not segment.isdigit()), "")
    if weight and bias == weight:
        return _Guess("norm")
    if len(weight) == 1 and bias is None:
        return _Guess("norm", doubt="" if re.search("norm|ln", last, re.IGNORECASE) else "or PReLU, or a plain scale")
    if _is_in_out(module):
        return _Guess("linear", ', stored="in_out"')
    if len(weight) == 2 and bias is None:
        if _EMBEDDING.search(last):
            return _Guess("embedding", doubt="by its name; or a linear layer with no bias")
        return _Guess("linear", doubt="no bias, so it could be an embedding")
    if len(weight) == 2 and bias == weight[:1]:
        if mixed and weight[0] == weight[1]:
            return _Guess("linear", ', stored="in_out"', "square, in a file that stores other weights as [in, out]")
        return _Guess("linear")
    if len(weight) >= 3 and bias in (None, weight[:1], weight[1:2]):
        if bias is not None and weight[0] != weight[1]:
            return _Guess("conv" if bias == weight[:1] else "conv_transpose")
        if _TRANSPOSED.search(last):
            return _Guess("conv_transpose", ", transpose_kernel=False", "by its name; or fx.conv")
        return _Guess("conv", doubt="or fx.conv_transpose; the shapes fit both")
    return None


def _after_flatten(modules: list[Module], guesses: Mapping[str, _Guess]) -> dict[str, _Guess]:
    """Mark the linear layers whose input width only a flattened feature map explains."""
    shapes = {module.name: shape for module in modules if (shape := _shapes(module)[0])}
    channels = {shape[0] for name, shape in shapes.items() if guesses[name].rule == "conv"}
    widths = {shape[1] if guesses[name].rule == "embedding" else shape[0] for name, shape in shapes.items()}
    doubt = 'if Flax flattens a feature map into it, add layout="o (c s) -> (s c) o", c=CHANNELS'
    return {
        name: guesses[name]._replace(doubt=doubt)
        for name, shape in shapes.items()
        if guesses[name][:2] == ("linear", "") and suggests_flatten(shape[1], channels, widths)
    }


def _queries(guesses: Mapping[str, _Guess]) -> dict[str, _Guess]:
    """Mark the linear layers that are attention's queries, as Flax's own layer holds them in another shape."""
    found = {}
    for module, qkv, out in separate_projections([name for name, guess in guesses.items() if guess.rule == "linear"]):
        call = f"fx.attention({for_every_block(module)!a}, qkv={qkv!a}, out={out!a})"
        query = join(module, qkv[0])
        found[query] = guesses[query]._replace(doubt=f"for Flax's attention layer, put first {call}")
    return found


def _guess_tensor(name: str, tensor: LazyTensor) -> _Guess:
    if not is_floating(tensor.dtype) or name.endswith(("inv_freq", "attn.bias", "masked_bias", "mask")):
        return _Guess("param", doubt="perhaps a buffer; fx.skip it if the Flax model computes it")
    return _Guess("param", doubt="copied as it is; add steps if its layout differs" if tensor.ndim > 1 else "")


def _patterns(name: str) -> list[str]:
    """Patterns for `name`, from the widest to the narrowest."""
    # A pattern cannot spell its own special characters, so a wildcard stands for them.
    literal = ".".join(re.sub(r"[*{}]+", "*", segment) or "*" for segment in name.split(".")) if name else ""
    last = re.search(r"(?<![^.])[^.*]*[^.*\d][^.*]*(\.\d+)?$", literal)
    by_last = [f"**.{last[0]}"] if last else []
    return [*by_last, for_every_block(literal), as_pattern(literal), literal]


def _lines(guesses: Mapping[str, _Guess], neighbours: list[str]) -> Iterator[str]:
    """The fewest rules that cover `guesses`, and none of `neighbours` that has another guess."""
    found: dict[str, set[tuple[str, str] | None]] = {}
    folded: dict[str, set[str]] = {}
    for name in dict.fromkeys([*guesses, *neighbours]):
        patterns = _patterns(name)
        for pattern in patterns:
            found.setdefault(pattern, set()).add(guesses[name][:2] if name in guesses else None)
            folded.setdefault(pattern, set()).add(patterns[-3])
    chosen: dict[tuple[str, str, str], str] = {}
    for name, guess in guesses.items():
        patterns = _patterns(name)
        # `**` hides where a layer is, so it must save at least two lines.
        worthwhile = (p for p in patterns if len(found[p]) == 1 and (p[:2] != "**" or len(folded[p]) > 2))
        key = (guess.rule, next(worthwhile, patterns[-1]), guess.options)
        chosen[key] = chosen.get(key) or guess.doubt
    for (rule, pattern, options), doubt in sorted(chosen.items(), key=lambda item: item[0][1]):
        text = (
            ascii(pattern)
            if '"' in pattern or "'" in pattern or not pattern.isprintable() or "\\" in pattern
            else f'"{pattern}"'
        )
        yield f"fx.{rule}({text}{options})," + (f"  # guess: {doubt}" if doubt else "")
