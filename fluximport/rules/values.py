"""How each leaf is made from the checkpoint's tensors: a graph that runs forwards and backwards.

qkv = Value(tensor, "qkv.weight")
kernel = qkv.then(take(slice(0, 4)), transpose())

kernel.tensor                   the leaf, as a lazy view of the file        import
kernel.evaluate(source)         the same from other tensors                 optimizer state
kernel.put(trained, state)      rows 0 to 3 of state["qkv.weight"] change   export
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, MutableMapping, Sequence

from fluximport.tensors import LazyTensor


class Mismatch(Exception):
    """Why a tensor does not suit a rule or a step. The stage that catches it makes a `Problem` of it."""


class Operation(ABC):
    """Makes one lazy tensor from others."""

    def summary(self) -> str:
        """What a plan or a message shows."""
        return repr(self)

    @abstractmethod
    def forward(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        """The result, which reads nothing yet."""

    @abstractmethod
    def backward(self, result: LazyTensor, inputs: Sequence[LazyTensor]) -> Sequence[LazyTensor]:
        """Inputs that give `result`. Whatever `result` does not determine stays as it is in `inputs`."""

    def forward_moments(self, inputs: Sequence[LazyTensor]) -> LazyTensor:
        """The optimizer's moment for the result, from the moments of the inputs."""
        return self.forward(inputs)


class Value:
    """A tensor of the checkpoint, or the result of an operation on other values."""

    __slots__ = ("in_out", "inputs", "name", "operation", "tensor")

    def __init__(
        self,
        tensor: LazyTensor,
        name: str | None = None,
        operation: Operation | None = None,
        inputs: Sequence["Value"] = (),
        *,
        in_out: bool = False,
    ) -> None:
        self.tensor = tensor
        self.name = name
        self.operation = operation
        self.inputs = inputs
        self.in_out = in_out
        """Set on a weight that an editing rule has declared to be stored as [in, out]."""

    @classmethod
    def of(cls, operation: Operation, inputs: Sequence["Value"]) -> "Value":
        return cls(operation.forward([value.tensor for value in inputs]), None, operation, inputs)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    def then(self, *operations: Operation) -> "Value":
        """This value after each of the operations in turn."""
        value = self
        for operation in operations:
            value = Value(operation.forward((value.tensor,)), None, operation, (value,))
        return value

    def named(self, name: str, *, in_out: bool = False) -> "Value":
        """The same tensor as an entry of the edited state dict."""
        return Value(self.tensor, name, None, (self,), in_out=in_out or self.in_out)

    def entries(self) -> list[str]:
        """The names in the edited state dict that this value is made from."""
        if self.name is not None:
            return [self.name]
        return [name for value in self.inputs for name in value.entries()]

    def sources(self) -> list[str]:
        """The names in the checkpoint that this value is made from, each once."""
        if not self.inputs:
            return self.entries()
        return list(dict.fromkeys(name for value in self.inputs for name in value.sources()))

    def operations(self) -> Iterator[Operation]:
        """The operations from the first source to this value."""
        if self.inputs:
            yield from self.inputs[0].operations()
        if self.operation is not None:
            yield self.operation

    def evaluate(self, source: Callable[[str], LazyTensor], *, moments: bool = False) -> LazyTensor:
        """This value, had the checkpoint held other tensors."""
        if not self.inputs:
            return source(self.entries()[0])
        inputs = [value.evaluate(source, moments=moments) for value in self.inputs]
        if self.operation is None:
            return inputs[0]
        return self.operation.forward_moments(inputs) if moments else self.operation.forward(inputs)

    def put(self, result: LazyTensor, checkpoint: MutableMapping[str, LazyTensor]) -> None:
        """Change `checkpoint` so that this value becomes `result`."""
        if not self.inputs:
            checkpoint[self.entries()[0]] = result
        elif self.operation is None:
            self.inputs[0].put(result, checkpoint)
        else:
            current = [value.evaluate(checkpoint.__getitem__) for value in self.inputs]
            for value, wanted in zip(self.inputs, self.operation.backward(result, current), strict=True):
                value.put(wanted, checkpoint)
