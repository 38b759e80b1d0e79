"""The likely cause of a divergence, and its fix. Each is tested on the recorded values where they can tell."""

import math
from collections.abc import Sequence

import numpy as np

from fluximport.parity.align.pairs import OutputPair
from fluximport.parity.closeness import Match, default_rtol, is_reordered, line_up, rounding_of
from fluximport.parity.diagnose import activations
from fluximport.parity.recording import Array, ModuleCall, RecordedModule, Recording
from fluximport.tensors import widened
from fluximport.text import format_shape

ROUNDING = (
    "The error grew a little in each layer, with no jump, as rounding does in a deep model. "
    "To be sure, run both models in float64."
)
_FLOAT32_ROUNDING = rounding_of(np.dtype(np.float32))


def wrong_function(pair: OutputPair, before: Sequence[OutputPair]) -> tuple[str, bool] | None:
    """A hint if the two sides provably apply different activations, and whether that is before the layer."""
    recent = [earlier.output for earlier in before[-3:] if earlier.output]
    # An error counts only if it stands out from the rounding that came before it.
    least_error = max(_FLOAT32_ROUNDING, 3 * min((match.error.rank for match in recent), default=0))
    if pair.input is not None:
        if pair.input.error.rank > least_error and (hint := _about_activations(recent, pair.input)):
            return hint, True
        recent.append(pair.input)
    if pair.output is None or not pair.output.error.rank > least_error:
        return None
    hint = _about_activations(recent, pair.output)
    return (hint, False) if hint else None


def _about_activations(sources: Sequence[Match], result: Match) -> str | None:
    """A hint if the two sides make `result` from one of `sources` with different functions."""
    ours = activations.function_between([source.a for source in sources], result.a)
    if ours is None:
        return None
    theirs = activations.function_between([source.b for source in sources], result.b)
    return activations.explain(ours, theirs) if theirs and theirs != ours else None


def epsilons_differ(pair: OutputPair) -> bool:
    ours, theirs = pair.a_module.epsilon, pair.b_module.epsilon
    return ours is not None and theirs is not None and not math.isclose(ours, theirs, rel_tol=1e-3)


def epsilon_shows(pair: OutputPair) -> bool:
    """Whether the layer adds an error that its epsilon, and not rounding, accounts for."""
    if not epsilons_differ(pair) or pair.output is None or pair.input is None:
        return False
    return pair.output.error.rank > max(2 * rounding_of(pair.a.dtype, pair.b.dtype), 4 * pair.input.error.rank)


def about_layer(pair: OutputPair, nearby: Sequence[OutputPair]) -> str | None:
    """Why a layer may give another output for the same input."""
    ours, theirs = pair.a_module, pair.b_module
    if theirs.is_training:
        flag = "use_running_average" if "Norm" in theirs.kind else "deterministic"
        return f"The Flax {theirs.kind} is in training mode. Pass {flag}=True, or call model.eval() in NNX."
    if hint := about_training(ours):
        return hint
    if ours.is_convolution and (hint := _about_precision(pair)):
        return _about_bias(pair) or hint
    return _about_swapped_layers(pair, nearby) or about_values(pair) or _about_kind_of_layer(pair)


def about_training(module: RecordedModule) -> str | None:
    """A hint if a PyTorch module ran in training mode, and is one that this changes."""
    if module.is_training and any(word in module.kind for word in ("BatchNorm", "Dropout")):
        return f"The PyTorch {module.kind} is in training mode. Call model.eval() before recording."
    return None


def about_values(pair: OutputPair) -> str | None:
    """What a layer's input, output and settings show of why it differs."""
    if pair.output is None:
        return _about_window(pair) or "The shapes differ. Check the layer's sizes, and the axes that it works on."
    if not np.isfinite(pair.output.error.absolute):
        return "There is a NaN or an infinity. Look for an overflow, a negative variance, or a fully masked row."
    return (
        _about_transposed_kernel(pair)
        or about_epsilon(pair)
        or _about_bias(pair)
        or about_factor(pair.output)
        or _about_window(pair)
    )


def about_factor(match: Match) -> str | None:
    """A hint if one side's values are the other's times one number."""
    a, b = (np.real(widened(array)).ravel() for array in (match.a, match.b))
    if a.size < 2 or not a.any() or not b.any():
        return None
    factor = float(a @ b / (b @ b))
    if not np.abs(a - factor * b).max() < 0.01 * np.abs(a - b).max():
        return None
    return f"PyTorch's values are {factor:.5g} times those of the port, so a scale is missing or wrong."


def about_attention(heads: int | None, is_inside: bool = False) -> str:
    where = "The layer holds attention" if is_inside else "Attention comes just before it"
    count = f" (PyTorch has {heads})" if heads else ""
    return f"{where}. Compare the number of heads{count}, the scale, the mask and rotation."


def about_input(pair: OutputPair, a: Recording) -> str | None:
    """What may have gone wrong between two layers."""
    if pair.input is None:
        return None
    if is_reordered(pair.input):
        return (
            "The input has the same values in another order. Check each reshape and transpose. After a flatten, "
            "pass layout='o (c h w) -> (h w c) o' to fx.linear, as PyTorch flattens channels first."
        )
    maker = _maker(pair.a_call, a)
    if maker and "Pool" in (module := a.module(maker.module)).kind and module.window:
        return (
            f"In PyTorch the input comes from {maker.label}, a {module.kind} with {_window_text(module)}. Give the "
            f"{pair.port} pool that stride and explicit padding: Flax's default stride is 1, "
            "and SAME pads unevenly under a stride."
        )
    return f"In PyTorch the input comes from {maker.label} ({a.module(maker.module).kind})." if maker else None


def _maker(call: ModuleCall, recording: Recording) -> ModuleCall | None:
    """The module without weights whose output is the call's first input."""
    earlier = recording.calls[: recording.calls.index(call)][-8:]
    makers = (c for c in earlier if any(np.array_equal(x, call.inputs[0]) for x in c.outputs.values()))
    maker = next(makers, None)
    return maker if maker and not recording.module(maker.module).has_weights else None


def _window_text(module: RecordedModule) -> str:
    return ", ".join(f"{name}={value}" for name, value in module.window.items())


def _about_window(pair: OutputPair) -> str | None:
    """A hint on the stride, padding and dilation of a convolution."""
    ours, theirs = pair.a_module, pair.b_module
    if not ours.is_convolution or not theirs.window:
        return None
    settings = f"PyTorch has {_window_text(ours)}; {pair.port} has {_window_text(theirs)}."
    if "Transpose" in ours.kind:
        padding = "Flax's padding on each side is dilation * (kernel - 1) - PyTorch's padding."
        flip = "The kernel may be unflipped: import it with fx.conv_transpose, and the layer's own transpose_kernel."
        return f"{flip if pair.output else ''} {padding} {settings}".strip()
    is_strided = any(digit in theirs.window.get("strides", "") for digit in "23456789")
    if is_strided and "SAME" in theirs.window.get("padding", "").upper():
        return (
            "Under a stride, Flax's default SAME padding pads unevenly, and PyTorch pads both sides alike. "
            f"Pass padding={ours.window.get('padding')} to the Flax layer."
        )
    return f"Compare the padding, strides and dilation, then the kernel's axes. {settings}"


def _about_swapped_layers(pair: OutputPair, nearby: Sequence[OutputPair]) -> str | None:
    """A hint if this layer and one near it give each other's output."""
    for other in nearby:
        if other is pair:
            continue
        matches = [line_up(pair.a, other.b), line_up(other.a, pair.b)]
        if all(match and match.error.is_within(default_rtol(pair.a.dtype, pair.b.dtype)) for match in matches):
            return (
                f"{pair.b_call.label} and {other.b_call.label} give each other's output, so their weights are "
                "swapped. Check the order of the names in the rules."
            )
    return None


def _difference(pair: OutputPair) -> Array:
    assert pair.output is not None
    return np.asarray(np.real(widened(pair.output.b) - widened(pair.output.a)))


def _about_transposed_kernel(pair: OutputPair) -> str | None:
    """A hint if a square kernel is the wrong way round.

    x·(xW) equals x·(xWᵀ), so the error of a transposed kernel is at right angles to the input.
    """
    if pair.input is None or pair.input.b.size != pair.b.size or not pair.b.ndim or not pair.b.size:
        return None
    x, error = np.real(widened(pair.input.b)), _difference(pair)
    if error.size != x.size or pair.output is None or pair.output.error.rank < 0.01:
        return None
    width = max(x.shape[-1], error.shape[-1])
    if x.size % width:
        return None
    x, error = x.reshape(-1, width), error.reshape(-1, width)
    lengths = np.linalg.norm(x, axis=1) * np.linalg.norm(error, axis=1)
    limit = min(default_rtol(pair.a.dtype, pair.b.dtype), 0.1 / math.sqrt(width))
    if not np.abs((x * error).sum(1)).sum() < limit * lengths.sum():
        return None
    return (
        f"The square kernel, {format_shape((width, width))}, is transposed the wrong way. torch.nn.Linear stores "
        "[out, in], which fx.linear transposes; a file that stores [in, out] needs stored='in_out'."
    )


def about_epsilon(pair: OutputPair) -> str | None:
    ours, theirs = pair.a_module.epsilon, pair.b_module.epsilon
    if epsilons_differ(pair):
        port = pair.port
        return (
            f"The epsilon is {ours:g} in PyTorch and {theirs:g} in {port}. Pass epsilon={ours:g} to the {port} layer."
        )
    if "Norm" in pair.a_module.kind and None in (ours, theirs):
        wanted = "" if ours is None else f" PyTorch's is {ours:g}."
        return f"Compare the two norms' epsilon, and the axes that they reduce.{wanted}"
    return None


def _about_bias(pair: OutputPair) -> str | None:
    """A hint if the error is the same in every row."""
    error = _difference(pair)
    if error.ndim < 2 or error.size <= error.shape[-1]:
        return None
    rows = error.reshape(-1, error.shape[-1])
    if not np.ptp(rows, axis=0).max() <= 0.01 * np.abs(rows).max():
        return None
    return "Each feature is off by a constant, so the bias is missing or wrong."


def _about_precision(pair: OutputPair) -> str | None:
    if pair.output is None or not 1e-4 < pair.output.error.rank < 1e-2 or pair.a.dtype != np.float32:
        return None
    return "An error this small suggests reduced precision, such as weights cast to 16 bits. Import as float32."


def _about_kind_of_layer(pair: OutputPair) -> str | None:
    """What to check in this kind of layer, where its values show no cause."""
    kind = pair.a_module.kind
    if not kind:
        return None
    if not pair.link.is_sure and not pair.link.has_steps:
        return "Nothing compared inside it differs, so check its own code: a residual, an activation or a reshape."
    if "Attention" in kind:
        return "Check that query, key and value are not swapped, then the number of heads, the mask and the scale."
    if kind in ("LSTM", "GRU"):
        return (
            "Compare the directions and the initial state. A recurrent layer can also amplify rounding, "
            "so try a few time steps, or float64."
        )
    return _about_precision(pair)
