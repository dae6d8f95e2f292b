"""Models ranked on the tasks that they share."""

from collections import defaultdict
from typing import NamedTuple

from fvbench.report.caveats import copy_notes, data_line
from fvbench.report.scores import MAIN_VARIANTS, Index, Score, Series, score, shared_tasks
from fvbench.report.tables import (
    MISSING,
    Table,
    counted,
    latex,
    listed,
    markdown,
    markdown_text,
    number,
    signed,
)

LEGEND = (
    "Mean first-token accuracy on test items and, in parentheses, the gain over unsteered on the "
    "same items. Each column averages the tasks that all of its models share: compare down a "
    "column, and across columns only where they leave out the same tasks."
)


class _Column(NamedTuple):
    series: Series
    tasks: list[str]
    scores: dict[str, Score]

    def cell(self, model: str) -> str:
        found = self.scores.get(model)
        return f"{number(found.accuracy.value)} ({signed(found.delta.value)})" if found else MISSING


def leaderboard(index: Index) -> list[Table]:
    """One table for each setting."""
    return [_table(index, setting) for setting in index.settings]


def leaderboard_notes(index: Index) -> list[str]:
    return [LEGEND, data_line(index.results), *copy_notes(index.results)]


def leaderboard_markdown(index: Index) -> str:
    notes = [markdown_text(note) + "\n" for note in leaderboard_notes(index)]
    return "\n".join(
        ["# Function vector leaderboard\n", *notes, *map(markdown, leaderboard(index))]
    )


def leaderboard_latex(index: Index) -> str:
    notes = Table("Function vector leaderboard", [], [], notes=leaderboard_notes(index))
    return "\n".join(map(latex, [notes, *leaderboard(index)]))


def _table(index: Index, setting: str) -> Table:
    title = setting.capitalize()
    columns = _columns(index, setting)
    if not columns:
        return Table(title, [], [], notes=["Nothing that can be ranked was measured."])
    ranking = max(columns, key=lambda column: (len(column.scores), len(column.tasks)))
    # Rounded, so that the order of a sum never breaks a tie.
    values = {model: round(found.accuracy.value, 9) for model, found in ranking.scores.items()}
    rows = []
    for model in sorted(index.models, key=lambda model: (-values.get(model, -1), model)):
        rank = unsteered = ten_shot = MISSING
        if model in values:
            rank = str(1 + sum(value > values[model] for value in values.values()))
            unsteered = number(ranking.scores[model].unsteered)
            ten_shot = number(index.ten_shot(model, ranking.tasks))
        rows.append([rank, model, unsteered, ten_shot, *(one.cell(model) for one in columns)])
    counts = [str(len(column.tasks)) for column in (ranking, ranking, *columns)]
    headers = ["rank", "model", "unsteered", "10-shot", *(one.series.label for one in columns)]
    basis = (
        f"Ranked by {ranking.series.label} on {counted(len(ranking.tasks), 'shared task')}, "
        "which are also the tasks of the unsteered and 10-shot columns."
    )
    notes = [basis, *_left_out(index, columns)]
    return Table(title, headers, [*rows, ["", "tasks averaged", *counts]], 2, notes)


def _columns(index: Index, setting: str) -> list[_Column]:
    main = [variant for variant in MAIN_VARIANTS if variant in index.variants]
    # A selection without any main variant still gets a table.
    variants = main or sorted(index.variants - index.controls) or sorted(index.variants)
    sources = {series.source for model in index.models for series in index.all_series(model)}
    columns = []
    for series in (
        index.series(v, setting, source) for v in variants for source in sorted(sources)
    ):
        groups = {model: index.rows(model, series) for model in index.models}
        models, tasks = shared_tasks(groups)
        if models:
            scores = {model: score(groups[model], tasks) for model in models}
            columns.append(_Column(series, tasks, scores))
    return columns[: len(MAIN_VARIANTS)]


def _left_out(index: Index, columns: list[_Column]) -> list[str]:
    every = {case.task for case in index.results.cases}
    labels = defaultdict(list)
    for column in columns:
        label = column.series.label
        if tasks := sorted(every - set(column.tasks)):
            labels["Tasks", listed(tasks), "not measured on every model"].append(label)
        if models := [model for model in index.models if model not in column.scores]:
            labels["Models", listed(models), "no measured task in common"].append(label)
    return [
        f"{kind} left out of {', '.join(names)} ({why}): {missing}."
        for (kind, missing, why), names in labels.items()
    ]
