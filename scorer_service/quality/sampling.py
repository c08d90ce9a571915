"""Picks the rows that are most worth labelling."""

from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans

from scorer_service.judging.answers import Answer
from scorer_service.judging.reading import Floats

# For each row that is wanted: so many are scored, and so many of the least sure ones are kept.
SCORED_FOR_EACH, DOUBTFUL_FOR_EACH = 20, 3


def varied(vectors: Floats, count: int) -> list[int]:
    """The row nearest to the middle of each of `count` clusters, the largest cluster first."""
    if len(vectors) <= count:
        return list(range(len(vectors)))
    clusters = KMeans(count, n_init=1, random_state=0).fit(vectors)
    distances, picked = clusters.transform(vectors), []
    for cluster in np.argsort(-np.bincount(clusters.labels_, minlength=count), kind="stable"):
        picked.append(int(distances[:, cluster].argmin()))
        distances[picked[-1]] = np.inf
    return picked


def doubtful(answers: Sequence[Sequence[Answer]], vectors: Floats, count: int) -> list[int]:
    """Varied among the least sure, as those alone are often near copies of one another."""
    sureness = np.array([min(answer.confidence for answer in row) for row in answers])
    pool = np.argsort(sureness, kind="stable")[: count * DOUBTFUL_FOR_EACH]
    return [int(pool[index]) for index in sorted(varied(vectors[pool], count))]
