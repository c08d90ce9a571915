"""Groups rows that are near copies of one another. Such rows are no test of each other."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from scorer_service.fits.near_copies import SKETCH_BYTES, NearCopies, Sketches, sketch_of

# Texts from one template all resemble each other, and then only closer copies count.
SIMILARITIES = (0.7, 0.85, 1.0)
FEWEST_GROUPS = 10


class Copies(NamedTuple):
    groups: NDArray[np.int64]  # For each row, a number that its near copies share.
    known: NearCopies | None  # None if no similarity tells these rows apart.

    @property
    def distinct(self) -> list[int]:
        """The last row of each group, in order."""
        return sorted({group: row for row, group in enumerate(self.groups.tolist())}.values())


def find_copies(states: Sequence[str]) -> Copies:
    return _copies(np.stack([sketch_of(state) for state in states]))


def _copies(sketches: Sketches) -> Copies:
    rows = len(sketches)
    first, second, shared = _likely_pairs(sketches)
    for similarity in SIMILARITIES:
        near = shared >= (least := round(similarity * SKETCH_BYTES))
        links = coo_array((np.ones(near.sum()), (first[near], second[near])), (rows, rows))
        count, groups = connected_components(links, directed=False)
        if count >= FEWEST_GROUPS and np.bincount(groups).max() <= rows / 2:
            return Copies(groups, NearCopies(np.ascontiguousarray(sketches.T), least))
    if count <= FEWEST_GROUPS:
        return Copies(np.arange(rows), None)
    # Most rows are one template. They count singly, and must not hide the copies among the rest.
    others = groups != np.bincount(groups).argmax()
    rest, groups = _copies(sketches[others]), np.arange(rows, 2 * rows)
    groups[others] = rest.groups
    return Copies(groups, rest.known)


def _likely_pairs(sketches: Sketches) -> NDArray[np.int64]:
    """[3, pairs]: two rows, and how many bytes they share.

    For each four bytes, a row meets the first row that has the same four. So the time is linear.
    """
    found = []
    for band in sketches.view(np.uint32).T:
        _, firsts, place = np.unique(band, return_index=True, return_inverse=True)
        [rows] = np.nonzero(firsts[place] != np.arange(len(band)))
        met = firsts[place[rows]]
        found.append([rows, met, (sketches[rows] == sketches[met]).sum(1)])
    return np.concatenate(found, axis=1)
