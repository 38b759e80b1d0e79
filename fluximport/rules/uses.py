"""How a model's forward pass uses a leaf, described without JAX. Every axis here is one of the leaf's own."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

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
    """False if the model takes a block's pixels, or flattens the map's axes, in an unusual order."""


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
