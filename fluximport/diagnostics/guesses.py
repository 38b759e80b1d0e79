"""Guessing the kind of each PyTorch module from its tensors' names and shapes, for a draft.

Each `_as_...` function takes the module's tensors and returns its guess, if they look like that kind of layer.
"""

import re
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from fluximport.diagnostics.projections import separate_projections
from fluximport.patterns import for_every_block, join, last_word
from fluximport.rules.calls import Call
from fluximport.rules.layers.layer_rule import TorchModule
from fluximport.rules.layers.norm import COUNTER, STATISTICS
from fluximport.rules.layers.recurrent import cell_tensors, gate_count
from fluximport.tensors.shapes import Shape

_EMBEDDING_NAMES = re.compile(r"emb|wte|wpe|^shared$|^tok|attention_bias|lookup", re.IGNORECASE)
_TRANSPOSED_NAMES = re.compile(r"deconv|transpos|conv_?t(?![a-z])|convtr|(?<![a-z])up", re.IGNORECASE)
_NORM_NAMES = re.compile("norm|ln", re.IGNORECASE)
_USUAL_HEAD_SIZE = 64
_FLATTEN_DOUBT = 'if Flax flattens a feature map into it, add layout="o (c s) -> (s c) o", c=CHANNELS'
_RULES_BY_GATES = {4: "lstm", 3: "gru"}


class Guess(NamedTuple):
    """One line of a draft: a rule's function, its options, and what makes it a guess."""

    rule: str
    options: Mapping[str, Any] = {}
    doubt: str = ""

    def text(self, pattern: str) -> str:
        """The rule for this pattern, as it stands in a rule file."""
        return Call(self.rule, (pattern,), self.options).text()


def guess_layers(modules: Mapping[str, TorchModule]) -> dict[str, Guess]:
    """A guess for each module that looks like a layer. Outer modules must come first, to take their parts."""
    is_mixed = any(_is_stored_in_out(module) for module in modules.values())
    guesses = {}
    for name, module in modules.items():
        guess = (
            _as_attention(module)
            or _as_conv(module)
            or _as_embedding(module)
            or _as_linear(module, is_mixed)
            or _as_norm(module)
            or _as_recurrent(module)
        )
        if guess is not None:
            guesses[name] = guess
    return guesses | _marked_flattens(modules, guesses) | _marked_queries(guesses)


def _shapes(module: TorchModule) -> tuple[Shape, Shape | None]:
    """The shape of the weight, which is empty if there is none or it is taken, and that of the bias."""
    weight, bias = module.peek("weight"), module.peek("bias")
    bias_shape = None if bias is None else bias.shape
    if weight is None or join(module.name, "weight") in module.scope.taken:
        return (), bias_shape
    return weight.shape, bias_shape


def _is_stored_in_out(module: TorchModule) -> bool:
    """Whether the bias shows that the weight is [in, out]."""
    weight, bias = _shapes(module)
    return len(weight) == 2 and bias == weight[1:] != weight[:1]


def _as_attention(module: TorchModule) -> Guess | None:
    query = module.peek("in_proj_weight") or module.peek("q_proj_weight")
    if query is None or len(query.shape) != 2:
        return None
    for layer in ("in_proj_", "q_proj_", "k_proj_", "v_proj_", "out_proj."):
        module.take(f"{layer}weight")
        module.take(f"{layer}bias")
    heads = 1 if query.shape[1] % _USUAL_HEAD_SIZE else query.shape[1] // _USUAL_HEAD_SIZE
    return Guess("attention", {"heads": heads}, "no shape gives the number of heads")


def _as_conv(module: TorchModule) -> Guess | None:
    """A plain or a transposed convolution, whose tensors often have the same shapes."""
    weight, bias = _shapes(module)
    if len(weight) < 3 or bias not in (None, weight[:1], weight[1:2]):
        return None
    module.weight_and_bias()
    if bias is not None and weight[0] != weight[1]:
        return Guess("conv" if bias == weight[:1] else "conv_transpose")
    if _TRANSPOSED_NAMES.search(last_word(module.name)):
        return Guess("conv_transpose", {"transpose_kernel": False}, "by its name; or fx.conv")
    return Guess("conv", doubt="or fx.conv_transpose; the shapes fit both")


def _as_embedding(module: TorchModule) -> Guess | None:
    weight, bias = _shapes(module)
    if len(weight) != 2 or bias is not None or not _EMBEDDING_NAMES.search(last_word(module.name)):
        return None
    module.take("weight")
    return Guess("embedding", doubt="by its name; or a linear layer with no bias")


def _as_linear(module: TorchModule, is_mixed: bool) -> Guess | None:
    """`is_mixed` says that the file stores some linear weights as [in, out]."""
    weight, bias = _shapes(module)
    if len(weight) != 2 or bias not in (None, weight[:1], weight[1:]):
        return None
    is_in_out = _is_stored_in_out(module)
    module.weight_and_bias()
    if bias is None:
        return Guess("linear", doubt="no bias, so it could be an embedding")
    if is_mixed and weight[0] == weight[1]:
        return Guess("linear", {"stored": "in_out"}, "square, in a file that stores other weights as [in, out]")
    return Guess("linear", {"stored": "in_out"} if is_in_out else {})


def _as_norm(module: TorchModule) -> Guess | None:
    weight, bias = _shapes(module)
    guess = None
    if module.peek("weight") is not None:
        is_bare_vector = len(weight) == 1 and bias is None
        if not weight or not (bias == weight or is_bare_vector):
            return None
        module.weight_and_bias()
        is_sure = bias is not None or _NORM_NAMES.search(last_word(module.name))
        guess = Guess("norm", doubt="" if is_sure else "or PReLU, or a plain scale")
    elif module.peek("gamma") is not None and module.peek("beta") is not None:
        # Files that began in TensorFlow have these names.
        module.take("gamma")
        module.take("beta")
        guess = Guess("norm")
    return _as_batch_norm(module) or guess


def _as_batch_norm(module: TorchModule) -> Guess | None:
    if module.peek("running_mean") is None:
        return None
    for tensor in (*STATISTICS, COUNTER):
        module.take(tensor)
    return Guess("batch_norm")


def _as_recurrent(module: TorchModule) -> Guess | None:
    rule = _RULES_BY_GATES.get(gate_count(module) or 0)
    has_projection = module.peek("weight_hr_l0") is not None
    if rule is None or has_projection:
        return None
    for names in cell_tensors(module):
        for name in names:
            module.take(name)
    return Guess(rule)


def _marked_flattens(modules: Mapping[str, TorchModule], guesses: Mapping[str, Guess]) -> dict[str, Guess]:
    """The linear layers whose input is as wide as no layer's output, but could be a convolution's, flattened."""
    channels, widths = set(), set()
    plain_linear_inputs = {}
    for name, guess in guesses.items():
        weight = modules[name].peek("weight")
        if weight is None or not weight.shape:
            continue
        widths.add(weight.shape[1] if guess.rule == "embedding" else weight.shape[0])
        if guess.rule == "conv" and weight.shape[0] > 1:
            channels.add(weight.shape[0])
        elif guess.rule == "linear" and not guess.options:
            plain_linear_inputs[name] = weight.shape[1]
    return {
        name: guesses[name]._replace(doubt=_FLATTEN_DOUBT)
        for name, inputs in plain_linear_inputs.items()
        if _may_be_flattened(inputs, channels, widths)
    }


def _may_be_flattened(inputs: int, channels: Set[int], widths: Set[int]) -> bool:
    return inputs not in widths and any(inputs % count == 0 for count in channels)


def _marked_queries(guesses: Mapping[str, Guess]) -> dict[str, Guess]:
    """The linear layers that are queries, which Flax's attention layer holds in another shape."""
    marked = {}
    for module, qkv, out in separate_projections([name for name in guesses if guesses[name].rule == "linear"]):
        rule = Call.of("attention", for_every_block(module), qkv=qkv, out=out).advice()
        query = join(module, qkv[0])
        marked[query] = guesses[query]._replace(doubt=f"for Flax's attention layer, put first {rule}")
    return marked
