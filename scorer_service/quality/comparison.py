"""Two sets of answers on the same rows."""

from collections.abc import Sequence

from pydantic import BaseModel


class Comparison(BaseModel):
    rows: int
    only_first_right: int
    only_second_right: int
    p_value: float  # Of McNemar's exact test, two-sided.


def compare(first_right: Sequence[bool], second_right: Sequence[bool]) -> Comparison:
    from scipy.stats import binomtest  # It takes a second, which a plain `eval` need not wait.

    pairs = list(zip(first_right, second_right, strict=True))
    first, second = pairs.count((True, False)), pairs.count((False, True))
    p_value = binomtest(first, first + second).pvalue if first + second else 1
    return Comparison(
        rows=len(pairs), only_first_right=first, only_second_right=second, p_value=p_value
    )
