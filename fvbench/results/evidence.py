"""The rows that the findings rest on, and comparisons of them on what they share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fvbench.results.intervals import Estimate, Scores, item_scores, mean_accuracy, mean_delta
from fvbench.results.records import Measurement, Results

Side = dict[str, dict[str, Measurement]]
"""One model's rows of one variant, by task and then by instruction length ("" for none)."""


class Evidence:
    """A run's zero-shot rows at a third of the depth: nothing in them was tuned."""

    def __init__(self, results: Results) -> None:
        self.models = results.models
        self._sides: dict[tuple[str, str, str], Side] = defaultdict(dict)
        for case, row in results.rows():
            if (row.setting, row.layer_rule) == ("zero-shot", "third"):
                side = self._sides[case.model, case.variant, row.source]
                side.setdefault(case.task, {})[row.length] = row

    def side(self, model: str, variant: str, source: str = "") -> Side:
        return self._sides.get((model, variant, source), {})


def shared(*sides: Side) -> list[Side]:
    """The sides, cut down to the tasks that all have and the lengths that all with lengths have."""
    kept: list[Side] = [{} for _ in sides]
    for task in sorted(set.intersection(*map(set, sides))):
        with_lengths = [set(side[task]) for side in sides if "" not in side[task]]
        lengths = sorted(set.intersection(*with_lengths)) if with_lengths else [""]
        if lengths:
            for side, cut in zip(sides, kept, strict=True):
                rows = side[task]
                cut[task] = {name: rows[name] for name in ([""] if "" in rows else lengths)}
    return kept


class Term(NamedTuple):
    weight: float
    side: Side


def contrast(terms: Sequence[Term]) -> Estimate | None:
    """A weighted sum of the sides' accuracies, item by item. None if they share no task."""
    sides = shared(*(term.side for term in terms))
    if not sides[0]:
        return None
    weights = np.array([term.weight for term in terms])
    # mean_delta takes differences between -1 and 1.
    reach = float(weights[weights > 0].sum())
    scaled = mean_delta(
        weights / reach @ np.array([_steered(side[task]) for side in sides]) for task in sides[0]
    )
    return Estimate(*(reach * number for number in scaled))


def gain(new: Side, old: Side) -> Estimate | None:
    return contrast([Term(1, new), Term(-1, old)])


def gain_over_unsteered(side: Side) -> Estimate | None:
    differences = [_steered(rows) - _unsteered(rows) for rows in side.values()]
    return mean_delta(differences) if differences else None


def steered_accuracy(side: Side) -> Estimate | None:
    return mean_accuracy(map(_steered, side.values())) if side else None


def unsteered_accuracy(side: Side) -> Estimate | None:
    return mean_accuracy(map(_unsteered, side.values())) if side else None


def prompted_accuracy(side: Side) -> Estimate | None:
    """Accuracy on the items that the prompted model gets right, as the papers report it."""
    scores = [task for task in map(_steered_on_prompted, side.values()) if task.size]
    return mean_accuracy(scores) if scores else None


def _steered(rows: dict[str, Measurement]) -> Scores:
    return item_scores(row.steered for row in rows.values())


def _unsteered(rows: dict[str, Measurement]) -> Scores:
    return item_scores(row.unsteered for row in rows.values())


def _steered_on_prompted(rows: dict[str, Measurement]) -> Scores:
    """Per item, the mean over the lengths whose prompt gets it right; without the other items."""
    known = [(row.steered, row.prompted) for row in rows.values() if row.prompted]
    steered = np.array([item_scores([bits]) for bits, _ in known], ndmin=2)
    prompted = np.array([item_scores([bits]) for _, bits in known], ndmin=2)
    lengths = prompted.sum(axis=0)
    return np.asarray((steered * prompted).sum(axis=0)[lengths > 0] / lengths[lengths > 0])
