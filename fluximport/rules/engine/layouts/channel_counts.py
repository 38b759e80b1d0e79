"""Layouts that put a flattened map's channels last, with sizes that belong to another model."""

from collections.abc import Iterator, Sequence

from fluximport.rules.engine.layouts.advice import Advice
from fluximport.rules.engine.layouts.origin import Origin
from fluximport.rules.steps.layout import Layout
from fluximport.text import format_shape


def wrong_channel_counts(origins: Sequence[Origin]) -> Iterator[Advice]:
    for origin in origins:
        layout = origin.first.operation
        moved = layout.moved_last(origin.first.shape) if isinstance(layout, Layout) else {}
        counts = {origin.axes[axis]: count for axis, count in moved.items()}
        for feature_map in origin.use.maps if counts and origin.use else ():
            count = counts.get(feature_map.axes[0]) if len(feature_map.axes) == 1 else None
            if count not in (None, feature_map.shape[-1]):
                reason = (
                    f"{layout!r} puts {count} channels last, and the model's feature map there is "
                    f"{format_shape(feature_map.shape)}. Check the sizes in the rule."
                )
                yield Advice(origin, False, reason)
