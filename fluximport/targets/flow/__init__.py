"""Reading from a jaxpr how a model uses each leaf. Only shapes are followed, so a model of any size is cheap."""

from collections.abc import Sequence

from jax.extend.core import Jaxpr

from fluximport.rules.model import Slot
from fluximport.rules.uses import Traced
from fluximport.targets.flow.feature_maps import FeatureMaps
from fluximport.targets.flow.graph import Graph
from fluximport.targets.flow.heads import head_sizes
from fluximport.targets.flow.leaf_uses import LeafUses, as_input

__all__ = ["as_input", "uses_in"]


def uses_in(program: Jaxpr, slots: Sequence[Slot]) -> Traced:
    """The use of each leaf that the program reads. It has one input for each slot."""
    graph = Graph(program)
    leaves = LeafUses(graph.steps, dict(zip(graph.inputs, slots, strict=True)), FeatureMaps(graph.steps))
    return Traced(leaves.found, head_sizes(graph.steps, leaves.weights))
