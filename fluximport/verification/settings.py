"""Settings on which the two programs contradict each other: an epsilon, or the form of GELU.

These are the two commonest faults of a port, and among the smallest. In a model whose output is a few scores, either
can stay under the checker's limit. A contradiction needs evidence on both sides, since a right port may leave out a
head or fold a norm: PyTorch has a setting that JAX lacks, and JAX has one that PyTorch lacks.
"""

import math
from collections.abc import Iterable, Iterator

from fluximport.dataflow.graph import Graph
from fluximport.dataflow.stated_settings import epsilons_in, has_exact_gelu, has_number
from fluximport.parity.recording import TANH_GELU_COEFFICIENT, Recording, TorchRun
from fluximport.text import printable


def contradictions(graph: Graph, recording: Recording, run: TorchRun) -> Iterator[str]:
    """A sentence for each setting that differs, with its fix."""
    yield from _about_epsilons(graph, recording)
    is_in_jax = {"exact": has_exact_gelu(graph), "tanh": has_number(graph, TANH_GELU_COEFFICIENT)}
    in_jax = [form for form in is_in_jax if is_in_jax[form]]
    if len(in_jax) == len(run.gelu_forms) == 1 and in_jax != run.gelu_forms:
        theirs, ours = run.gelu_forms[0], in_jax[0]
        fix = f"Use gelu(x, approximate={theirs == 'tanh'})."
        yield f"PyTorch applies the {theirs} GELU, and JAX the {ours} form. {fix}"


def _about_epsilons(graph: Graph, recording: Recording) -> Iterator[str]:
    of_modules = {call.module: recording.module(call.module).epsilon for call in recording.calls}
    in_pytorch = {name: epsilon for name, epsilon in of_modules.items() if epsilon is not None}
    in_jax = epsilons_in(graph)
    only_in_pytorch = [name for name, epsilon in in_pytorch.items() if not _is_among(epsilon, in_jax)]
    only_in_jax = [each for each in in_jax if not _is_among(each, [*in_pytorch.values(), *recording.constants])]
    if only_in_pytorch and only_in_jax:
        name = only_in_pytorch[0]
        yield printable(
            f"The epsilon of {name} is {in_pytorch[name]:g} in PyTorch, and the JAX model has {only_in_jax[0]:g}. "
            "Make them equal."
        )


def _is_among(number: float, others: Iterable[float]) -> bool:
    # A model in bfloat16 holds its constants with 8 bits.
    return any(math.isclose(number, other, rel_tol=1e-2) for other in others)
