"""The rule `edit`."""

from collections.abc import Mapping, Sequence

from fluximport.errors import RuleError
from fluximport.patterns import Pattern, join
from fluximport.rules.edits import Edit, EditResult, SizeInModel, StateDict
from fluximport.rules.rule import Rule, call_text
from fluximport.rules.steps.step import Step, checked_steps
from fluximport.rules.values import Mismatch
from fluximport.tensors import LazyTensor


class Edited(Step):
    """Changes nothing. It marks a tensor whose order the user has settled."""

    def __repr__(self) -> str:
        return "edited"

    def do(self, tensor: LazyTensor) -> LazyTensor:
        return tensor

    def undo(self, result: LazyTensor, original: LazyTensor) -> LazyTensor:
        return result


class TensorEdit(Edit):
    def __init__(self, name: str, tensors: Mapping[str, Sequence[Step]]) -> None:
        super().__init__(call_text("edit", name, tensors), name)
        self._module = Pattern(name)
        self._steps = {tensor: (*checked_steps(steps), Edited()) for tensor, steps in tensors.items()}

    def edit(self, state: StateDict, size_in_model: SizeInModel) -> EditResult:
        matched, problems = False, []
        for name in state.candidates(self._module):
            for tensor, steps in self._steps.items():
                module = name.removesuffix(tensor).removesuffix(".")
                if join(module, tensor) == name and self._module.match(module) is not None:
                    matched, value = True, state.entries[name]
                    try:
                        state.entries[name] = value.then(*steps).named(name, in_out=value.in_out)
                    except Mismatch as mismatch:
                        problems.append(self.problem(name, mismatch))
        return EditResult(matched, problems)


def edit(name: str, tensors: Mapping[str, Sequence[Step]]) -> Rule:
    """Pass a module's tensors through steps, and leave them under their names for a rule or for inference.

    The data flow checks take an edited tensor to be in the right order, even if its list of steps is empty.

    Args:
        name: A pattern for the PyTorch module.
        tensors: The steps for each of its tensors. A tensor that a module lacks is passed over.

    >>> rule = fx.edit("rnn", {"weight_ih_l0": [fx.rearrange("o (c h w) -> o (h w c)", c=16, h=5)]})
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(tensor, str) and tensor for tensor in tensors):
        raise RuleError(f"edit({name!r}) takes the steps for each tensor by name, as in {{'weight': [fx.transpose()]}}")
    return TensorEdit(name, tensors)
