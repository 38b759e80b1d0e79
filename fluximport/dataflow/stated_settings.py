"""The settings that a program states outright, and that no checkpoint holds: epsilons, and the form of its GELU."""

import math

from fluximport.dataflow.graph import Graph


def epsilons_in(graph: Graph) -> list[float]:
    """Each number that is added just before a square root, as a norm adds its epsilon."""
    epsilons = (graph.epsilon_before(node) for node in graph.nodes)
    return list(dict.fromkeys(epsilon for epsilon in epsilons if epsilon is not None))


def has_exact_gelu(graph: Graph) -> bool:
    return any(node.primitive in ("erf", "erfc") for node in graph.nodes)


def has_number(graph: Graph, number: float) -> bool:
    """Whether a constant of the program is this number, or its rounding to 16 bits."""
    constants = (graph.number(value) for value in graph.constants)
    return any(constant is not None and math.isclose(constant, number, rel_tol=1e-2) for constant in constants)
