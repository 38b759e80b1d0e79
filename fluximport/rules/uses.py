"""How a model's forward pass uses a leaf, described without JAX. Every axis here is one of the leaf's own."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from fluximport.rules.model import Slot

Axes = tuple[int, ...]
Side = Literal["input", "output", "each"]


class Product(NamedTuple):
    """A matrix product or a convolution with the leaf as its weight. Axes of length 1 are left out."""

    inputs: Axes
    """The contracted axes, in the order of the activation's."""
    outputs: Axes
    batch: Axes = ()
    window: Axes = ()
    input_dilation: tuple[int, ...] = ()
    groups: int = 1
    is_flipped: bool = False
    """Whether the model reverses the window first."""


class FeatureMap(NamedTuple):
    """A channels-last map that lies along some axes of the leaf."""

    side: Side
    """Whether the axes are a product's input or output, or meet the map element by element."""
    axes: Axes
    shape: tuple[int, ...]
    """The map's spatial sizes, then its channels."""
    start: int
    """Where the flattened map begins, on an axis that holds other features too."""
    is_shuffle: bool = False
    """Whether the map is one block of pixels in a pixel shuffle, which lies along a convolution's channels."""
    is_row_major: bool = True
    """False if the model takes the block's pixels in an unusual order."""


@dataclass
class Use:
    products: list[Product] = field(default_factory=list)
    maps: list[FeatureMap] = field(default_factory=list)
    stepped: set[int] = field(default_factory=set)
    """The axes that a scan or an index takes one entry at a time."""
    is_looked_up: bool = False
    """Whether it serves as a table of vectors."""
    is_scale: bool = False
    """Whether it multiplies an activation element by element."""

    @property
    def loops(self) -> set[int]:
        """The axes whose entries stay apart: those that are stepped through, and the batch axes of products."""
        return self.stepped | {axis for product in self.products for axis in product.batch}


class LowRankUpdate(NamedTuple):
    """The model computes with `kernel + scale * a @ b` wherever it uses the kernel."""

    a: "Slot"
    b: "Slot"
    scale: float


class Traced(NamedTuple):
    uses: "Mapping[Slot, Use]"
    head_sizes: Set[int]
    low_rank_updates: "Callable[[Set[Slot]], Mapping[Slot, LowRankUpdate]]"


class Untraceable(Exception):
    """Why the forward pass could not be traced."""


class Flow:
    """A model's data flow. It is read on first use, since tracing takes time and most imports need none."""

    def __init__(self, read: Callable[[], Traced]) -> None:
        self._read = read
        self.failure = ""
        """Set once `uses` has been asked for, if it is empty because the user's model could not be traced.
        Whatever needed the flow must then refuse."""

    @property
    def uses(self) -> "Mapping[Slot, Use]":
        """The use of each leaf that the forward pass reads."""
        return self._traced.uses

    @property
    def head_sizes(self) -> Set[int]:
        return self._traced.head_sizes

    def low_rank_updates(self, spare: "Set[Slot]") -> "Mapping[Slot, LowRankUpdate]":
        """The update of each kernel that has one whose factors are among the `spare` leaves."""
        return self._traced.low_rank_updates(spare)

    @cached_property
    def _traced(self) -> Traced:
        try:
            return self._read()
        except Untraceable as error:
            self.failure = str(error)
            return Traced({}, set(), lambda spare: {})
