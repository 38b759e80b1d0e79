"""What the checker found, as data and in words."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fluximport.errors import RuleError
from fluximport.name_groups import fold, folded_name
from fluximport.parity.diagnose.first_difference import Difference
from fluximport.text import format_shape, listing, printable
from fluximport.verification.limits import LIMIT
from fluximport.verification.outputs import describe


@dataclass(frozen=True)
class Comparison:
    """One output of the JAX model against the one that it stands for.

    Attributes:
        ours: Its place in the JAX model's output, such as `logits` or `0`. It is empty for a bare array.
        theirs: The name of PyTorch's in the trace.
        shape: The shape that was compared.
        how: What it took to bring the two to one shape, if anything.
        error: The relative error.
        ok: Whether that is within the limit. Integers must be equal.
    """

    ours: str
    theirs: str
    shape: tuple[int, ...]
    how: str
    error: float
    ok: bool

    def __str__(self) -> str:
        verb = "is" if self.ok else "differs from"
        theirs = " ".join(filter(None, [self.theirs, format_shape(self.shape), self.how]))
        size = f"a relative error of {self.error:.1e}" if math.isfinite(self.error) else "a NaN or an infinite error"
        return sentence(f"{describe(self.ours)} {verb} PyTorch's {theirs}, with {size}.")


@dataclass(frozen=True, repr=False)
class Verdict:
    """The outcome of `verify_rules`. Print it for what was shown, or for the first difference.

    Attributes:
        problems: A sentence for each reason to refuse the port.
        compared: A `Comparison` for each output of the JAX model.
        limit: The largest relative error that passes.
        inputs: The shape of each array that PyTorch was given.
        backbone: The PyTorch module that the JAX model stands for, if that is not the whole model.
        dropped: The tensors that PyTorch read on the way to the compared outputs, and that the JAX model does not.
        unreached_tensors: The checkpoint's tensors that the compared outputs of PyTorch do not depend on.
        unreached_leaves: The leaves that those of the JAX model do not depend on.
        difference: Where the models first differ, if their outputs do: its `layer`, `cause` and JAX `lines`.
        import_error: Why the rules do not import, if so.
        notes: Further sentences on what the run did not show.

    Examples:
        >>> import torch
        >>> from flax import linen
        >>> model, x = torch.nn.Linear(4, 2).eval(), torch.randn(3, 4)
        >>> like = fx.blueprint(linen.Dense(2), x.numpy())
        >>> verdict = fx.verify_rules(model.state_dict(), [], fx.record_torch(model, x), like=like)
        >>> verdict.ok, verdict.error < 1e-5
        (True, True)
        >>> str(verdict).splitlines()[0]
        'Verified: on one input ([3, 4]), with both models in float32 and a limit of 1.0e-04.'
    """

    problems: Sequence[str]
    compared: Sequence[Comparison] = ()
    limit: float = LIMIT
    inputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    backbone: str | None = None
    dropped: Sequence[str] = ()
    unreached_tensors: Sequence[str] = ()
    unreached_leaves: Sequence[str] = ()
    difference: Difference | None = None
    import_error: RuleError | None = None
    notes: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        """Whether the JAX model computes what PyTorch did on the recorded input, from the same weights."""
        return bool(self.compared) and not self.problems

    @property
    def error(self) -> float:
        """The largest relative error of any output. It is infinite if nothing could be compared."""
        return max((comparison.error for comparison in self.compared), default=math.inf)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Verdict: {'verified' if self.ok else 'not verified'}, with a relative error of {self.error:.1e}>"

    def __str__(self) -> str:
        lines = [line for text in self._sentences() for line in text.split("\n")]
        return "\n".join(map(printable, lines))

    def _sentences(self) -> Iterator[str]:
        shapes = listing([format_shape(shape) for shape in self.inputs.values()]) or "no arrays"
        setting = f"on one input ({shapes}), with both models in float32 and a limit of {self.limit:.1e}."
        yield f"Verified: {setting}" if self.ok else f"Not verified: {setting if self.compared else ''}".strip()
        if self.backbone:
            yield f"The JAX model stands for {printable(self.backbone)}, without the head that PyTorch runs after it."
        yield from self.problems
        yield from (str(comparison) for comparison in self.compared if comparison.ok)
        if self.difference:
            yield from self.difference.sentences()
        if self.unreached_tensors:
            yield f"Tensors that the run did not reach: {folded(self.unreached_tensors)}."
        if self.unreached_leaves:
            yield f"Leaves that the run did not reach: {folded(self.unreached_leaves)}."
        yield from self.notes
        if self.ok:
            yield "Another input may differ where it is longer, has larger values, or takes another branch."


def folded(names: Sequence[str]) -> str:
    """Names for a message, with repeated blocks as one."""
    return listing([folded_name(group) for group in fold(names, str)])


def sentence(text: str) -> str:
    """A text with its first letter in upper case, unless it starts with a keyword, and on one line."""
    return printable(text if text.startswith("outputs=") else text[0].upper() + text[1:])
