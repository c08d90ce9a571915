"""Whether counts of errors prove that the rate on new rows is low, up to a stated risk."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import bdtr

Counts = NDArray[np.int64]

# Each cut that is tried has at most this share of the rows of the one before.
THINNING = 0.9
SIMULATED_RUNS = 4000


def proves(errors: ArrayLike, rows: ArrayLike, rate: float, risk: float) -> NDArray[np.bool_]:
    """Clopper and Pearson's exact test. It may be tried on cuts in turn only until one fails."""
    return np.asarray(bdtr(errors, rows, rate) <= risk)


def proving_cuts(errors: Counts, rows: Counts, rate: float, risk: float) -> NDArray[np.bool_]:
    """For growing sets of rows, each inside the next. `risk` is that any of them passes wrongly.

    Trying many cuts gives many chances of luck. So each must pass a stricter test: the one that
    only `risk` of simulated runs pass anywhere, when they err at just that rate.
    """
    tried: list[int] = []
    for cut in reversed(np.flatnonzero(proves(0, rows, rate, risk))):
        if not tried or rows[cut] <= THINNING * rows[tried[0]]:
            tried.insert(0, int(cut))
    passed = np.zeros(len(rows), bool)
    if tried:
        steps, rng = np.diff(rows[tried], prepend=0), np.random.default_rng(0)
        simulated: Any = rng.binomial(steps, rate, (SIMULATED_RUNS, len(tried))).cumsum(1)
        luckiest = np.ones(SIMULATED_RUNS)
        for count, column in zip(rows[tried], simulated.T, strict=True):
            values, places = np.unique(column, return_inverse=True)
            luckiest = np.minimum(luckiest, bdtr(values, count, rate)[places])
        level = np.quantile(luckiest, risk, method="lower")
        passed[tried] = bdtr(errors[tried], rows[tried], rate) < level
    return passed
