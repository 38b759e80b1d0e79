"""Where no data flow is known: the layers that may meet a flattened feature map, judged by their widths.

A linear layer is in the clear if something other than a flatten explains its width:

    ResNet   conv 3 -> 64 -> 512, linear 512 -> 1000         512 is the last convolution's channels
    ViT      conv 3 -> 768, linear 768 -> 3072 -> 768        768 is a transformer's width, and 3072 comes from it
    LeNet    conv 1 -> 6 -> 16, linear 400 -> 120 -> 10      nothing makes 400, and it is 16 x 25: a doubt

With no convolution, a norm whose width no linear layer has stands for the channels. Pooling has no weights, so a
flatten after pooling alone looks like any first layer, and only the data flow finds it.

Widths cannot show the order of a flatten, so each doubt asks for a blueprint.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property
from typing import NamedTuple

from fluximport.rules.calls import Call, Expression
from fluximport.rules.engine.layouts.origin import Doubt, Origin, as_it_is, edit_with
from fluximport.rules.layers.conv import Conv, ConvTranspose, ConvTransposeConversion
from fluximport.rules.layers.linear import Linear
from fluximport.rules.layers.norm import BatchNorm, Norm
from fluximport.tensors import is_floating
from fluximport.tensors.shapes import Shape

# A map that is joined to other features is no multiple of its channels. It has at least this many positions.
_FEWEST_POSITIONS = 4
_SHUFFLE_FACTORS = (2, 3, 4, 5, 6, 8)
# The channels of an RGB image that is unshuffled by 2, 3 or 4 before its first convolution.
_UNSHUFFLED_IMAGE = (12, 27, 48)
# Only the user knows the number, and a guess would be pasted unchecked.
_CHANNELS = Expression("CHANNELS")


class _LayerWidths(NamedTuple):
    """A layer, as the widths of its input and its output."""

    origin: Origin
    inputs: int
    outputs: int

    @property
    def is_recurrent(self) -> bool:
        return self.origin.tensor.startswith("weight_ih")

    @property
    def is_open(self) -> bool:
        return _is_open(self.origin)


def possible_maps(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """The layers that may take a flattened map, make one, or lie at a pixel shuffle."""
    convolutions = _convolutions(origins)
    if not convolutions:
        yield from _flattens_after_a_norm(origins)
        return
    widths = _Widths(origins, convolutions)
    flattens = widths.flattens()
    for layer in [*flattens, *widths.flattens_among_mlps()]:
        yield _flatten_doubt(layer.origin, _divisors(layer.inputs, widths.channels))
    for layer in widths.unflattens(flattens):
        if layer not in flattens:
            yield _output_doubt(layer.origin)
    for layer in widths.shuffles():
        tensors = ["weight", "bias"]
        yield Doubt(layer.origin, "possible_shuffle", tensors, None, as_it_is(tensors))
    for origin in origins:
        if _is_bare(origin) and widths.may_hold_map(origin.entry.shape) and _is_open(origin):
            yield Doubt(origin, "possible_map", [origin.tensor], None, as_it_is([origin.tensor]))


def _is_bare(origin: Origin) -> bool:
    """Whether the leaf is a parameter of no layer, such as a class token, that keeps the order of its tensor."""
    is_of_layer = origin.layer is not None or origin.tensor.startswith("weight") or origin.tensor.endswith("weight")
    return not is_of_layer and not origin.states_axes and is_floating(origin.entry.tensor.dtype)


def _is_open(origin: Origin) -> bool:
    """Whether neither a rule nor the data flow settles the order of the leaf's elements."""
    return not origin.states_order and origin.use is None


def is_text_model(origins: Sequence[Origin]) -> bool:
    """Whether the input of each linear layer follows from the width of an embedding, so that none can be a flatten."""
    linears, tables = _matrices(origins)
    explained = _reachable(tables, {(layer.inputs, part) for layer in linears for part in _parts(layer.outputs)})
    return bool(tables) and all(layer.inputs in explained for layer in linears)


def _flattens_after_a_norm(origins: Sequence[Origin]) -> Iterator[Doubt]:
    """In a model with no convolution, a norm whose width no linear layer has may be that of an image's channels."""
    linears, _ = _matrices(origins)
    made = {width for layer in linears for width in _outputs(layer)}
    channels = {origin.entry.shape[0] for origin in origins if _is_channels_last_norm(origin)}
    channels -= made | {layer.inputs for layer in linears}
    for layer in linears:
        divisors = _divisors(layer.inputs, channels)
        if layer.inputs not in made and divisors and layer.is_open:
            yield _flatten_doubt(layer.origin, divisors)


def _is_channels_last_norm(origin: Origin) -> bool:
    if len(origin.entry.shape) != 1:
        return False
    if origin.layer is None:
        # Rules alone make Flax's leaves.
        return origin.leaf.keys[-1] in ("scale", "mean")
    return isinstance(origin.layer, Norm | BatchNorm) and origin.layer.is_channels_last


def _matrices(origins: Sequence[Origin]) -> tuple[list[_LayerWidths], set[int]]:
    """The linear layers and recurrent cells, and the widths of the embedding tables."""
    linears, tables, seen = [], set(), set()
    for origin in origins:
        shape = origin.entry.shape
        is_weight = origin.tensor in ("weight", "in_proj_weight") or origin.tensor.startswith("weight_ih")
        if len(shape) != 2 or not is_weight or origin.entry in seen:
            continue
        seen.add(origin.entry)
        if origin.leaf.keys[-1] == "embedding" or (origin.layer is not None and origin.layer.is_embedding):
            tables.add(shape[1])
        else:
            inputs, outputs = shape if origin.is_declared_in_out else shape[::-1]
            linears.append(_LayerWidths(origin, inputs, outputs))
    return linears, tables


def _is_transposed(origin: Origin) -> bool:
    return isinstance(origin.layer, ConvTranspose) or isinstance(origin.conversion, ConvTransposeConversion)


def _convolutions(origins: Sequence[Origin]) -> list[_LayerWidths]:
    """The convolutions that are channels last in the result, as Flax's are and Equinox's are not."""
    layers = []
    for origin in origins:
        shape, kind = origin.entry.shape, origin.layer
        if len(shape) < 3 or origin.tensor != "weight" or 0 in shape:
            continue
        if isinstance(kind, Conv | ConvTranspose):
            is_channels_last = kind.is_channels_last
        else:
            # A kernel with its window first is in Flax's order.
            is_channels_last = origin.places is not None and origin.places[2] == origin.axes[0]
        if not is_channels_last:
            continue
        groups = kind.groups if isinstance(kind, Conv | ConvTranspose) else 1
        outputs, inputs = shape[0], shape[1] * groups
        if _is_transposed(origin):
            inputs, outputs = outputs, inputs
        layers.append(_LayerWidths(origin, inputs, outputs))
    makers = Counter(layer.outputs for layer in layers)
    return [_with_guessed_groups(layer, makers) for layer in layers]


def _with_guessed_groups(layer: _LayerWidths, makers: Counter[int]) -> _LayerWidths:
    """Without the model's layer, a grouped convolution seems to take a width that nothing makes."""
    if layer.origin.layer is not None or layer.outputs % layer.inputs:
        return layer
    if not makers[layer.inputs] and makers[layer.outputs] > 1:
        return layer._replace(inputs=layer.outputs)
    return layer


def _reachable(widths: Iterable[int], pairs: Set[tuple[int, int]]) -> set[int]:
    """The widths, and all that follow from them by layers with these inputs and outputs."""
    found = set(widths)
    while new := {outputs for inputs, outputs in pairs if inputs in found} - found:
        found |= new
    return found


def _in_cycles(pairs: Set[tuple[int, int]]) -> set[tuple[int, int]]:
    """The layers whose output leads back to the width of their input."""
    return {(inputs, outputs) for inputs, outputs in pairs if inputs in _reachable([outputs], pairs)}


def _divisors(width: int, channels: Iterable[int]) -> list[int]:
    """The numbers of channels with which a map of several positions has this many elements."""
    return sorted(count for count in channels if 1 < count < width and width % count == 0)


def _parts(width: int) -> set[int]:
    """A fused layer's output may be cut in two for a gate, or in three for attention."""
    return set(_quotients(width, (1, 2, 3)))


class _Widths:
    """The widths of a model's layers, and which of them something other than a flattened map explains."""

    def __init__(self, origins: Sequence[Origin], convolutions: Sequence[_LayerWidths]) -> None:
        self._convolutions = convolutions
        self._linears, tables = _matrices(origins)
        self._cyclic = _in_cycles({(layer.inputs, layer.outputs) for layer in self._linears})
        self.channels = {layer.outputs for layer in convolutions}
        pairs = {(layer.inputs, layer.outputs) for layer in convolutions}
        after = {width: _reachable([width], pairs) for pair in pairs for width in pair}
        # These are the widths at which the convolutions end, and those at which they start. Widths that lead to
        # each other count as one, as those in a ResNet's last stage do.
        self._last = {width for width in self.channels if all(width in after[later] for later in after[width])}
        self._first = {
            width for width in after if all(other in after[width] for other in after if width in after[other])
        }
        self._layer_widths = tables | {
            width for layer in (*convolutions, *self._linears) for width in (layer.inputs, *_parts(layer.outputs))
        }
        self._streams = (self.channels | tables) & self._transformer_widths(origins)
        """The widths of the tokens that a transformer passes from block to block."""

    @cached_property
    def _pooled(self) -> set[int]:
        """The widths that global pooling may leave: the channels that cannot also be the size of a last map."""
        makers = Counter(layer.outputs for layer in self._convolutions)
        # The wide side of a bottleneck stage is a multiple of its narrow side, but several convolutions make it.
        stages = {width for width in self._last if makers[width] > 1}
        return stages | {width for width in self.channels if not _divisors(width, self._last)}

    def _transformer_widths(self, origins: Sequence[Origin]) -> set[int]:
        """The widths that have a layer norm or attention, and so are those of single tokens."""
        batch_norms = {origin.module for origin in origins if origin.tensor == "running_mean"}
        found = {
            origin.entry.shape[0]
            for origin in origins
            if len(origin.entry.shape) == 1 and origin.tensor in ("weight", "gamma")
            if origin.module not in batch_norms
        }
        squares = Counter(layer.inputs for layer in self._linears if layer.inputs == layer.outputs)
        fused = {layer.inputs for layer in self._linears if layer.outputs == 3 * layer.inputs}
        return found | {width for width, count in squares.items() if width in fused or count >= 4}

    def _explained(self, settled: Iterable[_LayerWidths]) -> set[int]:
        """The widths that need no flatten, given that the outputs of the `settled` layers need none."""
        plain, fused = set(), set()
        for layer in self._linears:
            fused |= {(layer.inputs, part) for part in _parts(layer.outputs)}
            plain |= {(layer.inputs, width) for width in _outputs(layer)}
        # In an autoencoder, 16 -> 256 and 256 -> 16 may lead to a map and from one, so neither explains the other.
        forward = {
            (inputs, outputs) for inputs, outputs in plain if inputs > outputs or (inputs, outputs) not in self._cyclic
        }
        starts = self._pooled | {width for layer in settled for width in _outputs(layer)}
        return _reachable(starts, forward) | _reachable(self._streams, plain | fused)

    def flattens(self) -> list[_LayerWidths]:
        """The linear layers and cells that may take a flattened map."""
        always_explained = self._explained([])
        unexplained = [layer for layer in self._linears if layer.inputs not in always_explained]
        if not unexplained:
            return []
        settled = [layer for layer in unexplained if not layer.is_open]
        # First come the layers whose input no other makes. What follows from those is no second doubt.
        first = [layer for layer in self._still_open(settled) if self._starts_from_a_map(layer)]
        later = [layer for layer in self._still_open([*settled, *first]) if layer.inputs in self._made_by_linears]
        return first + [layer for layer in later if _divisors(layer.inputs, self.channels)]

    def flattens_among_mlps(self) -> Iterator[_LayerWidths]:
        """The layers that narrow to a transformer's width, if there is one more of them than there are MLPs.

        A speech model flattens its convolutions' output into such a layer. Widths cannot say which one it is.
        """
        for stream in self._streams:
            widening = Counter(layer.outputs for layer in self._linears if layer.inputs == stream)
            for width, count in widening.items():
                takers = [layer for layer in self._linears if layer.inputs == width]
                is_mlp_only = all(layer.outputs == stream for layer in takers) and width not in self.channels
                # Once a rule has reordered one of them, the others are the MLPs. Confirming one shows no such thing.
                is_found = any(layer.origin.states_order and not layer.origin.is_confirmed for layer in takers)
                if is_mlp_only and not is_found and len(takers) == count + 1 and _divisors(width, self._last):
                    yield from (layer for layer in takers if layer.is_open)

    @cached_property
    def _made_by_linears(self) -> set[int]:
        return {width for layer in self._linears for width in _outputs(layer) if width != layer.inputs}

    def _still_open(self, settled: Iterable[_LayerWidths]) -> list[_LayerWidths]:
        """The linear layers whose input is not explained even by the outputs of the `settled` ones."""
        explained = self._explained(settled)
        return [layer for layer in self._linears if layer.inputs not in explained and layer.is_open]

    def _starts_from_a_map(self, layer: _LayerWidths) -> bool:
        """Whether no linear layer makes this one's input, which is wide enough to hold a map."""
        if layer.inputs in self._made_by_linears:
            return False
        narrowest = min((width for width in self._last if width > 1), default=0)
        return bool(_divisors(layer.inputs, self.channels)) or 0 < narrowest * _FEWEST_POSITIONS <= layer.inputs

    def unflattens(self, flattens: Sequence[_LayerWidths]) -> Iterator[_LayerWidths]:
        """The linear layers whose output may be reshaped into a map, as in a decoder."""
        first_layers = [layer for layer in self._convolutions if layer.inputs in self._first]
        # A network that takes an image widens it first, and a decoder narrows or upsamples its map.
        decoders = [layer for layer in first_layers if layer.outputs < layer.inputs or _is_transposed(layer.origin)]
        explained = self._explained(flattens)
        for layer in self._with_loose_outputs():
            # What comes after the convolutions is a head, unless a decoder could follow it.
            takers = decoders if layer.inputs in explained else first_layers
            if _divisors(layer.outputs, {taker.inputs for taker in takers}) and layer.is_open:
                yield layer

    def _with_loose_outputs(self) -> Iterator[_LayerWidths]:
        """The linear layers whose output no other layer seems to take as it is."""
        pairs = {(layer.inputs, layer.outputs) for layer in self._linears}
        later_channels = {layer.inputs for layer in self._convolutions} - self._first
        taken = later_channels | {inputs for inputs, outputs in pairs if inputs != outputs}
        # A width that only comes round to itself again may just as well be the last one.
        passed_on = later_channels | {inputs for inputs, _ in pairs - self._cyclic}
        from_tokens = _reachable(self._streams, pairs)
        for layer in self._linears:
            if layer.inputs in from_tokens:
                is_used = layer.outputs in self._streams or not taken.isdisjoint(_parts(layer.outputs))
            else:
                is_used = layer.outputs in passed_on
            if not is_used and not layer.is_recurrent:
                yield layer

    def may_hold_map(self, shape: Shape) -> bool:
        """Whether a parameter of this shape may be a map that fits in either order, or a matrix for a flattened one."""
        sides = [size for size in shape if size > 1]
        if len(sides) == 3:
            return len(set(sides)) == 1 and sides[0] in self._layer_widths
        if len(shape) != 2 or not self._layer_widths.isdisjoint(sides):
            return False
        return any(size >= _FEWEST_POSITIONS * count for size in sides for count in _divisors(size, self._last))

    def shuffles(self) -> Iterator[_LayerWidths]:
        """The convolutions with a width that no other layer meets, unless it is shuffled into or out of space."""
        layers = [*self._convolutions, *self._linears]
        made = {layer.outputs for layer in layers}
        loose = self.channels - {layer.inputs for layer in layers}
        flattened = {count for layer in self._linears for count in _divisors(layer.inputs, self.channels)}
        takers = Counter(layer.inputs for layer in self._convolutions)
        # Wider inputs that no layer makes are concatenations, as in a U-Net.
        image = min(takers.keys() - made, default=0)
        for layer in self._convolutions:
            taken_by_others = set(takers - Counter([layer.inputs]))
            is_shuffled = layer.outputs in loose - flattened and _shuffled(layer, layer.outputs) & taken_by_others
            is_unshuffled = layer.inputs not in made and _shuffled(layer, layer.inputs) & (loose - {layer.outputs})
            is_planar = len(layer.origin.entry.shape) == 4
            takes_unshuffled_image = is_planar and layer.inputs == image and image in _UNSHUFFLED_IMAGE
            if (is_shuffled or is_unshuffled or takes_unshuffled_image) and layer.is_open:
                yield layer


def _shuffled(convolution: _LayerWidths, width: int) -> set[int]:
    """The numbers of channels that a pixel shuffle may leave of a width."""
    spatial_axes = len(convolution.origin.entry.shape) - 2
    if spatial_axes < 2:
        return set()
    return set(_quotients(width, [factor**spatial_axes for factor in _SHUFFLE_FACTORS])) - {1}


def _quotients(width: int, divisors: Iterable[int]) -> list[int]:
    return [width // divisor for divisor in divisors if width % divisor == 0]


def _outputs(layer: _LayerWidths) -> set[int]:
    """The widths that a layer may give. A recurrent one has 1, 3 or 4 gates, and one or two directions."""
    if not layer.is_recurrent:
        return {layer.outputs}
    hidden = _quotients(layer.outputs, (1, 3, 4))
    return {size * directions for size in hidden for directions in (1, 2)}


def _flatten_doubt(origin: Origin, channels: Sequence[int]) -> Doubt:
    layer = origin.layer
    if type(layer) is Linear and origin.leaf.inferred and origin.tensor == "weight" and not origin.entry.in_out:
        fix = Call.of("linear", layout="o (c s) -> (s c) o", c=_CHANNELS)
        if layer.input_axes == 3:
            fix = Call.of("linear", layout="o (c h w) -> h w c o")
    else:
        pattern = "(c s) o -> (s c) o" if origin.is_declared_in_out else "o (c s) -> o (s c)"
        fix = edit_with({origin.tensor: [Call.of("rearrange", pattern, c=_CHANNELS)]})
    # A map that is joined to other features needs more than a layout.
    offered = fix if channels else None
    return Doubt(origin, "possible_flatten", [origin.tensor], offered, as_it_is([origin.tensor]), {"side": "input"})


def _output_doubt(origin: Origin) -> Doubt:
    pattern = "i (c s) -> i (s c)" if origin.is_declared_in_out else "(c s) i -> (s c) i"
    steps = {
        "weight": [Call.of("rearrange", pattern, c=_CHANNELS)],
        "bias": [Call.of("rearrange", "(c s) -> (s c)", c=_CHANNELS)],
    }
    return Doubt(origin, "possible_flatten", list(steps), edit_with(steps), as_it_is(steps), {"side": "output"})
