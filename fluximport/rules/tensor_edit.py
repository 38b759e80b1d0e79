"""The rule `edit`."""

from collections.abc import Mapping, Sequence

from fluximport.errors import Problem, RuleError
from fluximport.patterns import Pattern, join
from fluximport.rules.calls import Call
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.rule import Rule
from fluximport.rules.steps.step import Step, checked_steps
from fluximport.rules.values import Mismatch, Operation
from fluximport.tensors import LazyTensor


class EditMark(Operation):
    """Changes nothing. It follows the steps of an edit, and tells the layout checks that the user wrote those."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps

    def __repr__(self) -> str:
        return "edited"

    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        return inputs[0]

    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        return [result]


class TensorEdit(Edit):
    def __init__(self, name: str, tensors: Mapping[str, Sequence[Step]]) -> None:
        super().__init__(Call.of("edit", name, tensors), name)
        self._module = Pattern(name)
        self._steps = {tensor: checked_steps(steps) for tensor, steps in tensors.items()}

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        found: set[str] = set()
        has_unlisted_tensors = False
        problems = []
        for name in state.candidates(self._module):
            tensor = self._tensor_named(name)
            if tensor is None:
                has_unlisted_tensors |= self._module.match(name.rpartition(".")[0]) is not None
                continue
            found.add(tensor)
            value, steps = state.entries[name], self._steps[tensor]
            try:
                state.entries[name] = value.then(*steps, EditMark(steps)).named(name, in_out=value.in_out)
            except Mismatch as mismatch:
                problems.append(self.problem(name, mismatch))

        # Steps that reach no tensor leave a weight unedited. Only a name that cannot be a slip for another is passed
        # over, as "bias" is where the modules hold nothing but the edited "weight".
        absent = tuple(tensor for tensor, steps in self._steps.items() if steps and tensor not in found)
        if absent and (has_unlisted_tensors or not found):
            problems.append(Problem("idle_rule", facts={"rule": repr(self), "tensors": absent}))
        return EditResult(bool(found), problems)

    def _tensor_named(self, name: str) -> str | None:
        """Which of the rule's tensors an entry is, if it lies in a module that the rule matches."""
        for tensor in self._steps:
            module = name.removesuffix(tensor).removesuffix(".")
            if join(module, tensor) == name and self._module.match(module) is not None:
                return tensor
        return None


def edit(name: str, tensors: Mapping[str, Sequence[Step]]) -> Rule:
    """Pass a module's tensors through steps, and leave them under their names for a rule or for inference.

    An empty list of steps tells the layout checks that the tensor is in the right order as it is.
    Steps that reach no tensor are an error.

    Args:
        name: A pattern for the PyTorch module.
        tensors: The steps for each of its tensors. A tensor that a module lacks is passed over.

    >>> rule = fx.edit("rnn", {"weight_ih_l0": [fx.rearrange("o (c h w) -> o (h w c)", c=16, h=5)]})
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(tensor, str) and tensor for tensor in tensors):
        raise RuleError(f"edit({name!r}) takes the steps for each tensor by name, as in {{'weight': [fx.transpose()]}}")
    return TensorEdit(name, tensors)
