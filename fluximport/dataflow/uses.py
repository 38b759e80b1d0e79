"""Reading from a jaxpr how a model uses each leaf. Only shapes are followed, so a model of any size is cheap."""

from collections.abc import Sequence
from functools import partial

from fluximport.dataflow.attention import Attention
from fluximport.dataflow.axes import Steps
from fluximport.dataflow.channels import maps_without_convolution
from fluximport.dataflow.feature_maps import FeatureMaps
from fluximport.dataflow.inlining import Program, outline
from fluximport.dataflow.leaf_uses import LeafUses
from fluximport.dataflow.low_rank import low_rank_updates
from fluximport.rules.model import Slot, Traced


def uses_in(program: Program, slots: Sequence[Slot]) -> Traced:
    """The use of each leaf that the program reads. It has one input for each slot."""
    graph = outline(program)
    steps = Steps(graph)
    maps = FeatureMaps(steps.all, maps_without_convolution(graph))
    leaves = LeafUses(steps.all, dict(zip(steps.inputs, slots, strict=True)), maps)
    attention = Attention(graph, {array.value for array in leaves.weights})
    return Traced(leaves.found, set(attention.head_sizes.values()), partial(low_rank_updates, graph, slots))
