"""The `tuned` layer rule. It is given tuning items only, so it cannot see the test items."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fvbench.method.placements import Placement, Steerer
from fvbench.method.presentations import Trial
from fvbench.method.scoring import Scorer
from fvbench.method.steering import steered
from fvbench.results.records import SweepPoint

if TYPE_CHECKING:
    from fvbench.engine.engine import Engine

_FIRST_ROUND = 1 / 3
"""The share of the items on which a tuned variant's whole grid is tried."""
_FINALISTS = 1 / 4


class Choice(NamedTuple):
    placement: Placement
    sweep: list[SweepPoint]


class _Sums(NamedTuple):
    """Over the items so far."""

    whole: float = 0
    probability: float = 0
    first_probability: float = 0
    first: float = 0


class _Tally:
    """One variant's placements, and how each has done."""

    def __init__(self, steerer: Steerer) -> None:
        self.steerer, self._is_tuned = steerer, steerer.recipe.variant.tuned
        self._sweep = steerer.sweep()
        self.sums = dict.fromkeys([*self._sweep, *steerer.grid()], _Sums())

    def ranked(self) -> list[Placement]:
        return sorted(self.sums, key=lambda place: self._merit(self.sums[place]), reverse=True)

    def _merit(self, sums: _Sums) -> tuple[float, ...]:
        """In a large grid, many placements tie on a few items or win by one lucky answer."""
        return (sums.whole + sums.probability, sums.first_probability) if self._is_tuned else sums

    def keep_finalists(self) -> None:
        """The layer sweep stays: its curve is a result, and the grid has to beat it."""
        finalists = self.ranked()[: math.ceil(_FINALISTS * len(self.sums))]
        self.sums = {placement: self.sums[placement] for placement in [*self._sweep, *finalists]}

    def choice(self, items: int) -> Choice:
        sweep = [
            SweepPoint(
                layers=list(dict.fromkeys(placement.layers)),
                accuracy=self.sums[placement].first / items,
                whole_accuracy=self.sums[placement].whole / items,
            )
            for placement in self._sweep
        ]
        return Choice(self.ranked()[0], [] if self._is_tuned else sweep)


def tune(
    engine: "Engine", scorer: Scorer, steerers: Sequence[Steerer], trials: Sequence[Trial]
) -> list[Choice]:
    """Each variant's best placement.

    A layer sweep goes by whole answers, and by their probability in a tie. A tuned variant goes by
    the sum of the two.
    """
    tallies = [_Tally(steerer) for steerer in steerers]
    first = math.ceil(_FIRST_ROUND * len(trials))
    _try(engine, scorer, tallies, trials[:first])
    for tally in tallies:
        tally.keep_finalists()
    _try(engine, scorer, tallies, trials[first:])
    return [tally.choice(len(trials)) for tally in tallies]


def _try(
    engine: "Engine", scorer: Scorer, tallies: Sequence[_Tally], trials: Sequence[Trial]
) -> None:
    tried = [(tally, placement) for tally in tallies for placement in tally.sums]
    if not (tried and trials):
        return
    found = steered(engine, scorer, trials, [tally.steerer.edit(place) for tally, place in tried])
    gains = np.stack([getattr(found, name).sum(0) for name in _Sums._fields], 1)
    for (tally, placement), gained in zip(tried, gains, strict=True):
        tally.sums[placement] = _Sums(*(gained + tally.sums[placement]).tolist())
