"""The `tuned` layer rule. It is given tuning items only, so it cannot see the test items."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fvbench.method.placements import Placement, Steerer
from fvbench.prompts import Prompt
from fvbench.results.records import SweepPoint

if TYPE_CHECKING:
    from fvbench.engine.engine import Engine

_FIRST_ROUND = 1 / 3
"""The share of the items on which a tuned variant's whole grid is tried."""
_FINALISTS = 1 / 4


class Choice(NamedTuple):
    placement: Placement
    sweep: list[SweepPoint]


class _Tally:
    """One variant's placements, with their right answers and summed probabilities so far."""

    def __init__(self, steerer: Steerer) -> None:
        self.steerer = steerer
        self.scores = {placement: np.zeros(2) for placement in steerer.candidates()}

    def ranked(self) -> list[Placement]:
        """In a large grid, many placements tie on a few items or win by one lucky answer."""
        if self.steerer.recipe.variant.tuned:
            return sorted(self.scores, key=lambda placement: -self.scores[placement].sum())
        return sorted(self.scores, key=lambda placement: tuple(-self.scores[placement]))

    def keep_finalists(self) -> None:
        """A plain layer sweep keeps every layer, because its curve is a result."""
        if self.steerer.recipe.variant.tuned:
            finalists = self.ranked()[: math.ceil(_FINALISTS * len(self.scores))]
            self.scores = {placement: self.scores[placement] for placement in finalists}

    def choice(self, items: int) -> Choice:
        sweep = [
            SweepPoint(layers=list(dict.fromkeys(placement.layers)), accuracy=right / items)
            for placement, (right, _) in self.scores.items()
        ]
        return Choice(self.ranked()[0], [] if self.steerer.recipe.variant.tuned else sweep)


def tune(engine: "Engine", steerers: Sequence[Steerer], prompts: Sequence[Prompt]) -> list[Choice]:
    """Each variant's best placement.

    A layer sweep goes by accuracy, and by the target's probability in a tie. A tuned variant goes
    by the sum of the two.
    """
    tallies = [_Tally(steerer) for steerer in steerers]
    first = math.ceil(_FIRST_ROUND * len(prompts))
    _try(engine, tallies, prompts[:first])
    for tally in tallies:
        tally.keep_finalists()
    _try(engine, tallies, prompts[first:])
    return [tally.choice(len(prompts)) for tally in tallies]


def _try(engine: "Engine", tallies: Sequence[_Tally], prompts: Sequence[Prompt]) -> None:
    tried = [(tally, placement) for tally in tallies for placement in tally.scores]
    edits = [tally.steerer.edit(placement) for tally, placement in tried]
    scores = engine.steer([p.ids for p in prompts], [p.target for p in prompts], edits)
    right, probability = (scores.rank == 0).sum(0).tolist(), scores.probability.sum(0).tolist()
    for (tally, placement), *gained in zip(tried, right, probability, strict=True):
        tally.scores[placement] += gained
