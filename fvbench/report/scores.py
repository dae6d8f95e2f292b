"""Measurements looked up by model and variant, and averaged over tasks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from fvbench.results.evidence import Side, gain_over_unsteered, steered_accuracy
from fvbench.results.intervals import Estimate, accuracy
from fvbench.results.records import Results

Key = TypeVar("Key")
MAIN_VARIANTS = ("demo", "instruction", "joint", "demo-tuned", "instruction-tuned", "joint-tuned")


class Series(NamedTuple):
    """The measurements that may be averaged together."""

    variant: str
    setting: str
    rule: str
    source: str = ""

    @property
    def label(self) -> str:
        tuned = self.rule == "tuned" and not self.variant.endswith("-tuned")
        origin = f" from {self.source}" if self.source else ""
        return self.variant + origin + (" (tuned layer)" if tuned else "")


class Score(NamedTuple):
    accuracy: Estimate
    unsteered: float
    delta: Estimate
    tasks: int


def score(rows: Side, tasks: Iterable[str] | None = None) -> Score:
    """The mean over `tasks` (by default, all; at least one), lengths averaged within a task."""
    chosen = {task: rows[task] for task in sorted(rows if tasks is None else tasks)}
    steered, delta = steered_accuracy(chosen), gain_over_unsteered(chosen)
    assert steered and delta
    return Score(steered, steered.value - delta.value, delta, len(chosen))


def mean_of(outcomes: Iterable[Iterable[str | None]]) -> float | None:
    """The mean accuracy over tasks, or None unless every task has outcomes."""
    tasks = [[accuracy(bits) for bits in task if bits] for task in outcomes]
    return fmean(map(fmean, tasks)) if tasks and all(tasks) else None


def shared_tasks(groups: Mapping[Key, Side]) -> tuple[list[Key], list[str]]:
    """The groups that can be set side by side, and the tasks that all of those have.

    While no task is common, the group with the fewest tasks is set aside, so that one model
    that can do next to nothing does not empty a table.
    """
    kept = [key for key, rows in groups.items() if rows]
    while kept:
        if tasks := set.intersection(*(set(groups[key]) for key in kept)):
            return kept, sorted(tasks)
        kept.remove(min(reversed(kept), key=lambda key: len(groups[key])))
    return [], []


def shared_scores(groups: Mapping[Key, Side]) -> dict[Key, Score]:
    kept, tasks = shared_tasks(groups)
    return {key: score(groups[key], tasks) for key in kept}


class Index:
    """A run's measurements, in an order that does not depend on the order of its cases."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self._rows: dict[str, dict[Series, Side]] = defaultdict(dict)
        for case in sorted(results.cases, key=lambda case: (case.variant, case.task)):
            for row in sorted(case.measurements, key=lambda row: row.key):
                series = Series(case.variant, row.setting, row.layer_rule, row.source)
                side = self._rows[case.model].setdefault(series, {})
                side.setdefault(case.task, {})[row.length] = row
        self.protocols = {(c.model, c.task, c.variant): c.protocol for c in results.cases}
        run = {case.model for case in results.cases}
        named = [model for lineage in results.lineages for model in lineage]
        self.models = [model for model in dict.fromkeys([*named, *sorted(run)]) if model in run]
        self.controls = {case.variant for case in results.cases if case.control}
        every = {series for rows in self._rows.values() for series in rows}
        self.variants = {series.variant for series in every}
        # Zero-shot leads: it is the setting that the findings speak of.
        self.settings = sorted({series.setting for series in every}, reverse=True) or ["zero-shot"]
        self._at_third = {series.variant for series in every if series.rule == "third"}

    def series(self, variant: str, setting: str = "", source: str = "") -> Series:
        """A variant as it is usually quoted: at L/3, unless it was only measured tuned."""
        rule = "third" if variant in self._at_third else "tuned"
        return Series(variant, setting or self.settings[0], rule, source)

    def rows(self, model: str, series: Series) -> Side:
        return self._rows[model].get(series, {})

    def all_series(self, model: str) -> list[Series]:
        return sorted(self._rows[model])

    def usual_series(self, model: str, setting: str = "") -> list[Series]:
        """One series for each of a model's variants and sources."""
        every = self.all_series(model)
        return [one for one in every if one == self.series(one.variant, setting, one.source)]

    def presentations(self, model: str) -> list[str]:
        record = self.results.models.get(model)
        if record is None:
            return []
        names = {*record.head_maps, *(one.presentation for one in record.extractions)}
        return sorted(names, key=lambda name: (name not in ("demo", "instruction"), name))

    def lineages(self) -> list[list[str]]:
        """The lineages of which at least two checkpoints were run."""
        run = ([model for model in line if model in self.models] for line in self.results.lineages)
        return [lineage for lineage in run if len(lineage) > 1]

    def ten_shot(self, model: str, tasks: Sequence[str]) -> float | None:
        """Accuracy with ten demonstrations and no vector, if it is known for all these tasks."""
        record = self.results.models.get(model)
        extractions = record.extractions if record else []
        prompted = {one.task: one.prompted for one in extractions if one.presentation == "demo"}
        return mean_of([prompted.get(task)] for task in tasks)
