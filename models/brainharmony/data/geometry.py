"""The two tables that place each brain region."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from brainharmony.aliases import Source
from brainharmony.data.tables.reading import read_table
from brainharmony.data.tables.table import Table
from brainharmony.errors import InputError
from brainharmony.messages import note


# Compared by identity, so that a module that holds one can be hashed.
@dataclass(frozen=True, eq=False, repr=False)
class Geometry:
    """The tables from which a model computes each brain region's position.

    Attributes:
        gradients: The functional gradients, `[regions, components]`.
        eigenmodes: The geometric eigenmodes, `[regions, components]`.
        region_names: The regions' names in the order of the rows, if they are known.

    Examples:
        >>> bh.Geometry(np.ones((12, 3), np.float32), np.ones((12, 5), np.float32)).regions
        12
    """

    gradients: NDArray[np.float32]
    eigenmodes: NDArray[np.float32]
    region_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        shapes = np.shape(self.gradients), np.shape(self.eigenmodes)
        if any(len(shape) != 2 for shape in shapes) or shapes[0][0] != shapes[1][0]:
            raise InputError(f"gradients and eigenmodes need one row per region, but have shapes {shapes}")

    @property
    def regions(self) -> int:
        return len(self.gradients)

    def __repr__(self) -> str:
        return f"Geometry(gradients={self.gradients.shape}, eigenmodes={self.eigenmodes.shape})"


def read_geometry(gradients: Source, eigenmodes: Source) -> Geometry:
    """Read the two tables, in any form that `read_scan` takes. The regions are the axis that they share.

    Args:
        gradients: The path of the table of functional gradients.
        eigenmodes: The path of the table of geometric eigenmodes.

    Returns:
        The geometry to give to a loader.

    Examples:
        >>> random = np.random.default_rng(0)
        >>> np.savetxt("gradients.csv", random.normal(size=(12, 3)), delimiter=",")
        >>> np.save("eigenmodes.npy", random.normal(size=(5, 12)))
        >>> bh.read_geometry("gradients.csv", "eigenmodes.npy")
        Geometry(gradients=(12, 3), eigenmodes=(12, 5))
    """
    first, second = _read_whole(gradients), _read_whole(eigenmodes)
    shared = set(first.values.shape) & set(second.values.shape)
    if not shared:
        raise InputError(
            f"the tables differ in their number of regions: {gradients} has {first.size}, "
            f"and {eigenmodes} has {second.size}"
        )
    first, second = _by_region(gradients, first, max(shared)), _by_region(eigenmodes, second, max(shared))
    if any(map(first.has_rows_in_another_order, second.row_labels)):
        raise InputError(f"{gradients} and {eigenmodes} name the same regions in different orders")
    return Geometry(first.values, second.values, second.row_names or first.row_names)


def _read_whole(path: Source) -> Table:
    table = read_table(path)
    if table.hole:
        raise InputError(f"{path}: {table.hole}")
    if table.left_out:
        note(f"{path}: left out {table.left_out}")
    return table


def _by_region(path: Source, table: Table, regions: int) -> Table:
    rows, columns = table.values.shape
    if rows == columns:
        raise InputError(
            f"{path}: the table is square, {table.size}, so the regions could run either way; "
            "build brainharmony.Geometry from arrays instead"
        )
    return table if rows == regions else table.transposed()
