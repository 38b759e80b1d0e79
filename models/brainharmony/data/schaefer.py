"""The Schaefer atlas of 400 parcels, whose 17-network order the authors' geometry has.

The same parcels are published in two other orders, the 7-network one and that of Kong et al. (2022). A name such as
`17Networks_LH_ContB_IPL_2` has a hemisphere, a network, maybe a part, and a number that counts within that part.
"""

import re
from collections import Counter
from functools import cache
from importlib import resources
from typing import NamedTuple

from brainharmony.data.bids import ScanPath
from brainharmony.data.content import ContentError
from brainharmony.data.tables.table import Names, Picks

PARCELS = 400
_NETWORKS = [
    *("viscent", "visperi", "sommota", "sommotb", "dorsattna", "dorsattnb", "salventattna", "salventattnb"),
    *("limbicb", "limbic", "limbica", "conta", "contb", "contc", "defaulta", "defaultb", "defaultc", "temppar"),
]
_NAME = re.compile(
    r"(?<![a-z])([lr]h)_((?:vis|sommot|dorsattn|salven|limbic|cont|default|temppar|language|aud)[a-z]*)"
    r"(?:_([a-z0-9]+))??_([0-9]{1,4})(?![_0-9a-z])"
)
ATLAS_NAME = re.compile(r"4S456|Schaefer.*(Combined|400|417)", re.IGNORECASE)
"""The names of the atlases that hold the 400 parcels, in any order."""
_OTHER_ORDER_IN_NAME = re.compile(
    r"""(?<!1)7[-_ ]?net | (yeo|networks?)[-_ ]?7(?![0-9]) | 400x7 | seg-7n | kong | 4s[0-9]+56
    # A 7 among the atlas's own numbers, as in Schaefer7n400p, Schaefer_400_7 or Schaefer407.
    | schaefer (2018|400|40|parcels|[-_ .npx])* 7(?![0-9])""",
    re.IGNORECASE | re.VERBOSE,
)
_ADVICE = (
    "but the model needs the Schaefer atlas's 17-network order. Parcellate with that one, or pass atlas= (--atlas) "
    "with a dseg.tsv that has an index_17network column, as XCP-D's does"
)


class _Parcel(NamedTuple):
    hemisphere: str
    network: str
    part: str
    number: int


def order_by_names(names: Names) -> Picks | None:
    """Where each of the 400 parcels is among these names, or None if they are not the atlas's."""
    found = {at: parcel for at, name in enumerate(names) if (parcel := _parse(name))}
    if 2 * len(found) <= len(names):
        return None
    places = {parcel: at for at, parcel in found.items()}
    if len(places) < len(found):
        twice = next(names[at] for at, parcel in found.items() if places[parcel] != at)
        raise ContentError(f"it names the region {twice!r} twice")
    for published in _published():
        # A pipeline may drop some parcels. With 300 or fewer, these could be the names of a coarser atlas.
        if len(places) > 300 and places.keys() <= set(published):
            return [places.get(parcel) for parcel in published]
    _require_400_in_17_networks(places, names)
    return _order_of_unpublished_names(places, names)


def _require_400_in_17_networks(places: dict[_Parcel, int], names: Names) -> None:
    if len(places) != PARCELS:
        raise ContentError(f"it names {len(places)} parcels of a Schaefer atlas, but the model needs the one of 400")
    networks = {parcel.network for parcel in places}
    if not networks <= set(_NETWORKS):
        order = "7-network" if "vis" in networks else "Kong2022 or another"
        raise ContentError(f"its regions, from {names[min(places.values())]!r}, are in the {order} order, {_ADVICE}")
    if any("7networks" in names[at].lower().replace("17networks", "") for at in places.values()):
        raise ContentError(f"its regions are in the 7-network order, {_ADVICE}")


def refuse_other_order(place: ScanPath) -> None:
    """Refuse a table without names of regions if its file's or its folders' names speak of another order or atlas."""
    names = {place.stem.replace(place.subject, ""): "its name"}
    for folder in (place.root.name, *place.relative.parent.parts):
        # Any other folder may be named after a person or a place, such as Hong Kong.
        if ATLAS_NAME.search(folder):
            names[folder] = "its folder's name"
    for name, where in names.items():
        if match := _OTHER_ORDER_IN_NAME.search(name):
            raise ContentError(f"the {match[0]!r} in {where} means the 7-network or the Kong2022 order, {_ADVICE}")
    atlas = place.entities.get("atlas")
    if atlas and not re.search("sc?haef+er|17n", place.stem, re.IGNORECASE):
        raise ContentError(
            f"its name says that its atlas is {atlas!r}, {_ADVICE}. If it is that atlas, name it atlas-Schaefer417"
        )


def _order_of_unpublished_names(places: dict[_Parcel, int], names: Names) -> Picks:
    """Order 400 parcels whose names have the 17 networks, but are not one of the published namings.

    Such names give the order of the networks and the order within a part, but not that of a network's parts.
    """

    def network(parcel: _Parcel) -> tuple[str, int]:
        return parcel.hemisphere, _NETWORKS.index(parcel.network)

    if len({parcel[:3] for parcel in places}) == len({network(parcel) for parcel in places}):
        return [places[parcel] for parcel in sorted(places, key=lambda parcel: (network(parcel), parcel.number))]
    last_numbers: dict[tuple[str, ...], int] = {}
    last_network = ("", 0)
    for parcel, at in places.items():
        part = parcel.hemisphere, parcel.network, parcel.part
        if network(parcel) < last_network or parcel.number < last_numbers.get(part, 0):
            raise ContentError(f"its regions are out of order at {names[at]!r}, {_ADVICE}")
        last_network, last_numbers[part] = network(parcel), parcel.number
    return list(places.values())


def _parse(name: str) -> _Parcel | None:
    match = _NAME.search(re.sub("[ .-]", "_", name.lower()))
    return _Parcel(match[1], match[2], match[3] or "", int(match[4])) if match else None


@cache
def _published() -> list[list[_Parcel]]:
    text = resources.files(__package__).joinpath("schaefer_names.txt").read_text().lower()
    namings = []
    for naming in text.split("\n\n"):
        parcels = []
        for line in naming.splitlines():
            if line.startswith("#"):
                continue
            label, *runs = line.split()
            hemisphere, network = label.split("_")
            counts: Counter[str] = Counter()
            for run in runs:
                part, length = run.split(":")
                for _ in range(int(length)):
                    counts[part] += 1
                    parcels.append(_Parcel(hemisphere, network, part, counts[part]))
        namings.append(parcels)
    return namings
