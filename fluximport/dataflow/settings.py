"""Reading a layer's settings from its operations, for a message that compares them with PyTorch's."""

import numpy as np

from fluximport.dataflow.graph import Graph, Node
from fluximport.dataflow.primitives import Kind


def window_of(node: Node) -> dict[str, str]:
    """The strides, padding and dilation of a convolution. Any other node has none."""
    if node.kind is not Kind.CONVOLUTION:
        return {}
    names = {"strides": "window_strides", "padding": "padding", "dilation": "rhs_dilation"}
    return {name: str(node.params[key]) for name, key in names.items()}


def epsilon_of(graph: Graph, node: Node) -> float | None:
    """The number that is added just before this node, if it is a square root."""
    addition = graph.makers.get(graph.origin(node.operands[0])) if node.kind is Kind.ROOT else None
    if addition is None or addition.kind is not Kind.ADD:
        return None
    for operand in addition.operands:
        constant = graph.constants.get(graph.origin(operand))
        if constant is not None and np.size(constant) == 1:
            return float(f"{np.asarray(constant).item():.3g}")
    return None


def angles_of(node: Node) -> int | None:
    """The value that a node takes the cosine of."""
    return node.operands[0] if node.primitive == "cos" else None
