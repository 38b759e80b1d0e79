"""Choices and orders of parts, the nearest to a likely order first.

Nine parts have 362,880 orders, so nothing lists them all. The search starts from the orders that the two programs
suggest, and pays for each swap away from those. From `a, b, c`, one swap gives `b, a, c`, `c, b, a` and `a, c, b`, and
two swaps give the other two orders.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reorderings(
    start: tuple[T, ...], most_swaps: int, substitutes: Callable[[T], Sequence[T]] = lambda _: ()
) -> Iterator[tuple[int, tuple[T, ...]]]:
    """Each other order that takes at most `most_swaps`, with the number that it takes.

    One order that takes more comes last, if there is any, which tells the search that a larger allowance would help.
    A swap may also trade an item for one of its `substitutes`.
    """
    seen = {start}
    waiting = [(0, start)]
    for swaps, order in waiting:
        for other in _one_swap_from(order, substitutes):
            if other not in seen:
                yield swaps + 1, other
                if swaps >= most_swaps:
                    return
                seen.add(other)
                waiting.append((swaps + 1, other))


def _one_swap_from(order: tuple[T, ...], substitutes: Callable[[T], Sequence[T]]) -> Iterator[tuple[T, ...]]:
    for first, second in itertools.combinations(range(len(order)), 2):
        swapped = list(order)
        swapped[first], swapped[second] = order[second], order[first]
        yield tuple(swapped)
    for position, item in enumerate(order):
        for substitute in substitutes(item):
            if substitute not in order:
                yield (*order[:position], substitute, *order[position + 1 :])


def selections(sizes: Sequence[int], total: int) -> Iterator[list[int]]:
    """The positions of two or more sizes that add up to the total.

    Runs of neighbours come first. Then comes each other mix of sizes, with the earliest items of each size.
    """
    mixes = set()
    for start in range(len(sizes)):
        sums = list(itertools.accumulate(sizes[start:]))
        if total in sums[1:]:
            stop = start + sums.index(total) + 1
            mixes.add(tuple(sorted(sizes[start:stop])))
            yield list(range(start, stop))
    for mix in _mixes(sorted(Counter(sizes).items()), total):
        if len(mix) > 1 and mix not in mixes:
            counts = Counter(mix)
            yield [at for at, size in enumerate(sizes) if sizes[:at].count(size) < counts[size]]


def _mixes(counts: Sequence[tuple[int, int]], total: int) -> Iterator[tuple[int, ...]]:
    """Each way to make the total from sizes, of which `counts` says how many there are."""
    if total == 0:
        yield ()
    elif 0 < total <= sum(size * count for size, count in counts):
        (size, count), *rest = counts
        for taken in range(count + 1):
            for others in _mixes(rest, total - taken * size):
                yield (size,) * taken + others


def placed(items: Sequence[T], sizes: Sequence[int], spans: Sequence[range]) -> tuple[T, ...] | None:
    """The items in the order of their places, if each in turn takes the first free span of its size.

    With the items in PyTorch's order of use and the spans in JAX's, this is their order in a port that does the same
    steps one after another. It is None if the sizes do not pair up.
    """
    if sorted(sizes) != sorted(map(len, spans)):
        return None
    free = list(spans)
    by_start = {}
    for item, size in zip(items, sizes, strict=True):
        span = next(span for span in free if len(span) == size)
        free.remove(span)
        by_start[span.start] = item
    return tuple(by_start[start] for start in sorted(by_start))
