"""The sums of vectors that may fill a weight, where PyTorch adds several biases and JAX has one.

An LSTM adds `bias_ih` and `bias_hh` whole. A GRU adds only their first two thirds, so one bias for all its gates is
`concatenate([ih[r] + hh[r], ih[z] + hh[z], ih[n]])`.
"""

from dataclasses import replace

from fluximport.discovery.inventory import Inventory
from fluximport.discovery.joins import in_parts
from fluximport.discovery.recipes import Combined, Piece, Source, mapped


def sums_with(source: Source, inventory: Inventory) -> list[Source]:
    """The source with all that PyTorch adds to it, and then with only some of that."""
    if isinstance(source, Combined):
        total = mapped(source, lambda piece: _total(piece, inventory))
        return [total] if total and total != source else []
    found = [_total(source, inventory)]
    for terms in _terms_with(source, inventory):
        position = terms.index(source)
        # A port may keep some terms apart. Those that it merges are likely neighbours, or just two.
        for start in range(position + 1):
            found += [_sum(terms[start:stop], inventory) for stop in range(position + 1, len(terms) + 1)]
        found += [_sum([source, other], inventory) for other in terms if other != source]
    return [each for each in dict.fromkeys(found) if each != source]


def _total(piece: Piece, inventory: Inventory) -> Source:
    if sums := _terms_with(piece, inventory):
        return _sum(max(sums, key=len), inventory)
    for split in [] if piece.cuts or piece.reindex or piece.padding else inventory.uses.splits(piece.name):
        whole = in_parts(piece, split)
        if (total := mapped(whole, lambda part: _total(part, inventory))) and total != whole:
            return total
    return piece


def _sum(terms: list[Piece], inventory: Inventory) -> Source:
    ordered = sorted(terms, key=lambda term: inventory.position[term.name])
    return ordered[0] if len(ordered) == 1 else Combined("sum", tuple(ordered))


def _terms_with(piece: Piece, inventory: Inventory) -> list[list[Piece]]:
    """The vectors of each recorded sum that has all of the piece and more, each cut as the piece is."""
    if len(piece.whole) != 1:
        return []
    span, found = _span_of(piece), []
    for terms in inventory.uses.sums(piece.name):
        own = next(term for term in terms if term.name == piece.name)
        names = [
            term.name
            for term in terms
            if (term.start, term.stop) == (own.start, own.stop)
            and inventory.tensors[term.name].piece.shape == piece.whole
        ]
        if own.start <= span.start and span.stop <= own.stop and len(names) > 1:
            found.append([replace(piece, name=name) for name in names])
    return found


def _span_of(piece: Piece) -> range:
    """The shortest run of a vector's entries that is known to hold the piece."""
    if not piece.cuts or piece.cuts[0][0].groups > 1:
        return range(piece.whole[0])
    cut, index = piece.cuts[0]
    return range(sum(cut.sizes[:index]), sum(cut.sizes[: index + 1]))
