"""One line of a comparison."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One compared output.

    Attributes:
        module: The PyTorch module, or the name of an array that was added by hand.
        name: The array's name in the first trace.
        twin: Its name in the second.
        absolute: The largest difference. It is infinite if the shapes differ.
        relative: `absolute` over the largest magnitude in the first array.
        tolerance: The largest `relative` that passes.
        problem: Why the row fails. It is empty if the row passes.
    """

    module: str
    name: str
    twin: str
    absolute: float
    relative: float
    tolerance: float
    problem: str

    @property
    def ok(self) -> bool:
        return not self.problem
