"""Accuracies and their differences, with 95% intervals."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
"""One number per test item of a task."""

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:z.3f} [{self.low:z.3f}, {self.high:z.3f}]"


def accuracy(bits: str) -> float:
    return bits.count("1") / len(bits)


def flips(new: str, old: str) -> tuple[int, int]:
    """How many items were gained, and how many lost."""
    if len(new) != len(old):
        raise ValueError(f"outcomes of {len(new)} and {len(old)} items cannot be paired")
    now, before = int(new, 2), int(old, 2)
    return (now & ~before).bit_count(), (before & ~now).bit_count()


def paired_delta(new: str, old: str) -> Estimate:
    """New less old accuracy on the same items, with Newcombe's (1998, method 10) score interval."""
    gained, lost = flips(new, old)
    first, second = (proportion(bits.count("1"), len(bits)) for bits in (new, old))
    both = new.count("1") - gained
    phi = _correlation(both, gained, lost, len(new) - both - gained - lost)

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(one**2 - 2 * phi * one * other + other**2, 0))

    delta = (gained - lost) / len(new)
    below = reach(first.value - first.low, second.high - second.value)
    above = reach(first.high - first.value, second.value - second.low)
    return _around(delta, delta - below, delta + above, floor=-1.0)


def proportion(count: int, n: int) -> Estimate:
    """`count` out of `n`, with Wilson's score interval."""
    share = count / n
    centre = (n * share + _Z**2 / 2) / (n + _Z**2)
    reach = _Z * math.sqrt(n * share * (1 - share) + _Z**2 / 4) / (n + _Z**2)
    return _around(share, centre - reach, centre + reach, floor=0.0)


def _correlation(both: int, gained: int, lost: int, neither: int) -> float:
    """The phi coefficient, with Newcombe's continuity correction where it is positive."""
    margins = (both + gained) * (both + lost) * (neither + gained) * (neither + lost)
    if not margins:
        return 0.0
    cross: float = both * neither - gained * lost
    if cross > 0:
        cross = max(cross - (both + gained + lost + neither) / 2, 0)
    return cross / math.sqrt(margins)


def item_scores(outcomes: Iterable[str]) -> Scores:
    """Per item, the share of these outcomes that are right.

    Averaging first is what keeps two instruction lengths on one item from counting as two items.
    """
    rows = [np.frombuffer(bits.encode(), dtype=np.uint8) == ord("1") for bits in outcomes]
    return np.asarray(np.mean(rows, axis=0), dtype=np.float64)


def mean_delta(differences: Iterable[Scores]) -> Estimate:
    """The mean over tasks of per-item differences, given as one array per task (at least one).

    Each task weighs the same. The interval is about further items of these tasks, not further
    tasks. For one task it is Bonett and Price's (2012) adjusted Wald interval.
    """
    return _mean_over_tasks(list(differences), floor=-1.0, padding=1.0)


def mean_accuracy(scores: Iterable[Scores]) -> Estimate:
    """Like `mean_delta`, for accuracies. For one task it is Agresti and Coull's (1998) interval."""
    return _mean_over_tasks(list(scores), floor=0.0, padding=2.0)


def _mean_over_tasks(tasks: list[Scores], floor: float, padding: float) -> Estimate:
    # `padding` made-up items at each extreme, shared among the tasks, keep the interval honest
    # where every item has the same score. They move the interval only, never the value.
    extra = padding / len(tasks)
    counts = np.array([len(task) for task in tasks])
    sums = np.array([task.sum() for task in tasks])
    squares = np.array([task @ task for task in tasks])
    padded = counts + 2 * extra
    means = (sums + extra * (1 + floor)) / padded
    variances = (squares + extra * (1 + floor**2)) / padded - means**2
    reach = _Z * math.sqrt((variances / padded).sum()) / len(tasks)
    value, centre = float((sums / counts).mean()), float(means.mean())
    return _around(value, centre - reach, centre + reach, floor)


def _around(value: float, low: float, high: float, floor: float) -> Estimate:
    """An interval that holds its value and stays within what is possible."""
    return Estimate(value, max(min(low, value), floor), min(max(high, value), 1.0))
