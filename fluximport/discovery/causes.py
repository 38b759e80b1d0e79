"""The first layer that cannot be matched, and the likely cause."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fluximport.dataflow.execution import as_working
from fluximport.discovery.cells import Cell
from fluximport.discovery.evaluation import Evaluator
from fluximport.discovery.landmarks import Landmarks
from fluximport.discovery.recipes import names_in
from fluximport.discovery.rows import row_error
from fluximport.discovery.search import Difference
from fluximport.parity.diagnose import activations
from fluximport.parity.recording import ROOT, Array, Call
from fluximport.tensors import is_floating
from fluximport.text import format_shape, listing


def is_among(epsilon: float, others: Iterable[float]) -> bool:
    return any(math.isclose(epsilon, other, rel_tol=1e-2) for other in others)


class Diagnosis:
    """Compares the values between the last match and the difference with PyTorch's calls in that stretch."""

    def __init__(self, difference: Difference, evaluator: Evaluator, landmarks: Landmarks, tolerance: float) -> None:
        self._difference, self._tolerance = difference, tolerance
        self._graph, self._inventory, self._recording = evaluator.graph, evaluator.inventory, landmarks.recording
        self._inputs = landmarks.inputs
        settled, evaluator.recipes = evaluator.recipes, difference.recipes
        goal, masks = difference.goal, evaluator.cells.masks
        self._wanted = [goal.product.operand] if goal and goal.product else self._graph.outputs
        filled, recent = sum(cell.bit for cell in difference.recipes), sum(cell.bit for cell in difference.cells)
        nodes = [node for node in self._graph.ancestors(self._wanted) if not masks[node.results[0]] & ~filled]
        self._nodes = [node for node in nodes if masks[node.results[0]] & recent]
        near = [value for node in self._nodes for value in (*node.operands, *node.results)]
        values = evaluator.compute(dict.fromkeys(value for value in near if value not in self._graph.views))
        self._values = {
            value: array for value, array in values.items() if isinstance(array, np.ndarray) and array.dtype.kind == "f"
        }
        evaluator.recipes = settled

    def sentences(self) -> list[str]:
        difference = self._difference
        owners = self._owners(difference.cells)
        done = self._owners(cell for cell in difference.recipes if cell not in difference.cells)
        if cell := difference.unfilled:
            known = f"The layers up to {self._last(done)} match, and then no" if done else "No"
            return [
                f"{known} tensor fits {cell.name} {format_shape(cell.shape)}. "
                f"The first layer that cannot be matched is {self._next_owner(done)}.",
                self._about_setup() or "The two models differ in their layers or in their sizes.",
            ]
        call, before, is_wrong = self._first_unmatched(owners, self._next_owner(owners | done))
        is_inside = is_wrong and (self._has(call.inputs) or not any(is_floating(x.dtype) for x in call.inputs))
        module = self._recording.module(call.module)
        how = "its input matches, and its output differs" if is_inside else "its input differs"
        how = "its output differs" if call.module == ROOT else how
        size = f" (by {difference.error:.1e} at the next check)" if difference.error else ""
        where = f" In the JAX model that is at or just before {difference.goal.name}." if difference.goal else ""
        agreed = [earlier.label for earlier in before if earlier.module in owners]
        last = f" The last layer that matches is {agreed[-1]}." if agreed else ""
        return [
            f"The first layer that cannot be matched is {call.label} ({module.kind}): {how}{size}.{last}{where}",
            self._about_setup() or self._about_epsilon([*before, call]) or self._cause(call, before, is_inside, done),
        ]

    def _first_unmatched(self, owners: set[str], following: str) -> tuple[Call, list[Call], bool]:
        """The first of the owners whose output differs, or else the following layer; the calls before; and which."""
        calls = self._recording.calls
        firsts = {call.module: at for at, call in reversed(list(enumerate(calls)))}
        turns = [firsts[module] for module in (*owners, following) if module in firsts]
        stretch = calls[min(turns) : max(turns) + 1] if turns else calls
        # A linear layer is right if its input is, though the JAX model may have fused or split its output.
        linear = {tensor.owner for tensor in self._inventory.usable if tensor.is_layer and tensor.data.ndim == 2}
        suspects = {owner for owner in owners - {ROOT} if owner not in linear or not self._has(self._inputs[owner])}
        for at, call in enumerate(stretch):
            if call.module in suspects and not self._has(call.outputs.values()):
                return call, stretch[:at], True
        at = next((at for at, call in enumerate(stretch) if call.module == following), len(stretch) - 1)
        return stretch[at], stretch[:at], False

    def _owners(self, cells: Iterable[Cell]) -> set[str]:
        recipes, tensors = self._difference.recipes, self._inventory.tensors
        return {tensors[name].owner for cell in cells for name in names_in(recipes[cell].source)}

    def _last(self, owners: set[str]) -> str:
        return next((c.label for c in self._recording.calls[::-1] if c.module in owners - {ROOT}), ROOT)

    def _next_owner(self, done: set[str]) -> str:
        """The layer that PyTorch ran next: the first that is left, and whose input the JAX model lacks."""
        if self._difference.goal is None and self._difference.unfilled is None:
            return ROOT
        is_matrix = self._difference.unfilled is None
        tensors = [t for t in self._inventory.usable if t.is_float and t.is_direct and t.data.ndim > is_matrix]
        left = [tensor.owner for tensor in tensors if tensor.owner not in done]
        if self._difference.unfilled:
            return next(iter(left), ROOT)
        return next((owner for owner in left[:8] if not self._has(self._inputs[owner])), ROOT)

    def _twin(self, array: Array) -> Array | None:
        """A JAX value with the same elements as this of PyTorch's."""
        theirs = np.sort(as_working(array), None)[None]
        ours = (value for value in self._values.values() if value.size == array.size)
        return next((x for x in ours if row_error(np.sort(x, None)[None], theirs) <= self._tolerance), None)

    def _has(self, arrays: Iterable[Array]) -> bool:
        return any(is_floating(array.dtype) and array.size and self._twin(array) is not None for array in arrays)

    def _about_setup(self) -> str | None:
        if altered := self._inventory.links.altered:
            return (
                f"The checkpoint's {listing(altered, 3)} differ from the weights that the trace was recorded with. "
                "Record the model that this checkpoint holds."
            )
        if training := [
            name
            for name, module in self._recording.modules.items()
            if module.is_training and any(word in module.kind for word in ("Dropout", "BatchNorm"))
        ]:
            return f"PyTorch ran {listing(training, 3)} in training mode. Call model.eval() before recording."
        return None

    def _about_epsilon(self, calls: Sequence[Call]) -> str | None:
        graph, sums = self._graph, {node.results[0] for node in self._nodes}
        for call in calls:
            # A norm of the model's own input depends on no weight, so it has no nodes.
            is_first = any(array is given for array in self._inputs[call.module] for given in self._inputs[ROOT])
            ours = [e for at, e in graph.epsilons.items() if (at not in graph.makers if is_first else at in sums)]
            epsilon = self._recording.module(call.module).epsilon
            if (
                epsilon is not None
                and ours
                and not is_among(epsilon, ours)
                and not self._has(call.outputs.values())
                and (is_first or self._has(call.inputs))
            ):
                return (
                    f"The epsilon of {call.label} is {epsilon:g} in PyTorch and {min(ours):g} in JAX. Use {epsilon:g}."
                )
        return None

    def _about_activation(self, call: Call, before: Sequence[Call]) -> str | None:
        results = [*call.outputs.values()] if call.module == ROOT else call.inputs
        owners = {tensor.owner for tensor in self._inventory.usable}
        weighted = (earlier for earlier in before if earlier.module in owners)
        outputs = (array for earlier in weighted for array in earlier.outputs.values())
        earlier = [array for array in outputs if is_floating(array.dtype) and array.size][-3:]
        twins = [twin for array in earlier if (twin := self._twin(array)) is not None]
        # A transpose before the next layer would hide that the function is elementwise.
        value = self._graph.origin(self._wanted[0])
        theirs = activations.function_between(earlier, results[0]) if results else None
        ours = activations.function_between(twins, self._values[value]) if theirs and value in self._values else None
        return activations.explain(theirs, ours).replace("Flax", "JAX") if ours and theirs and ours != theirs else None

    def _cause(self, call: Call, before: Sequence[Call], is_inside: bool, done: set[str]) -> str:
        module, graph = self._recording.module(call.module), self._graph
        used = {node.primitive for node in self._nodes}
        if not is_inside and (hint := self._about_activation(call, before)):
            return hint
        if (
            not done
            and not any(self._has(c.outputs.values()) for c in before)
            and not (is_inside and module.is_convolution)
        ):
            return (
                "Nothing before it matches. Check that the blueprint has the input that PyTorch was given, "
                "channels last for Flax, and that the two models are the same one."
            )
        if is_inside and module.is_convolution:
            settings = ", ".join(f"{name}={value}" for name, value in module.window.items())
            return f"Compare the padding, stride and dilation. PyTorch has {settings}, and SAME may pad unevenly."
        scores = [n for n in self._nodes if n.primitive == "dot_general" and graph.views.keys().isdisjoint(n.operands)]
        if scores and "exp" in used and "top_k" not in used and (not is_inside or module.epsilon is None):
            turned = graph.ancestors(scores[0].operands)
            is_rotary = any(
                node.primitive in ("concatenate", "stack", "complex") for node in turned if node in self._nodes
            )
            counts = (self._recording.module(name).heads for name in (call.module, call.module.rpartition(".")[0]))
            heads = next((f" (PyTorch has {count})" for count in counts if count), "")
            rotary = "the rotary base (rope theta) and the positions first, then " if is_rotary else ""
            return (
                "Attention differs, in every layout of its weights. "
                f"Compare {rotary}the scale, the mask and the number of heads{heads}."
            )
        between = [f"{c.label} ({m.kind})" for c in before if not (m := self._recording.module(c.module)).has_weights]
        ran = f" PyTorch runs {listing(between[-3:])} before it." if between else ""
        gelu = " The JAX model has a tanh here, as in the approximate GELU." if {"tanh", "integer_pow"} <= used else ""
        gelu = " The JAX model has the exact GELU here." if used & {"erf", "erfc"} else gelu
        return f"Compare the code just before it: an activation, a residual, a scale, a pool or a reshape.{ran}{gelu}"
