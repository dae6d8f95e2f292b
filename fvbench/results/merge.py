"""Several saved runs as one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from pydantic import JsonValue

from fvbench.errors import FvbenchError
from fvbench.results.protocols import differences
from fvbench.results.records import Case, ModelRecord, Results, TaskRecord


def merge(runs: Sequence[Results]) -> Results:
    """The union of the runs. Where two have the same case, the later in the list wins."""
    if not runs:
        raise FvbenchError("there are no runs to merge")
    tasks = _tasks(runs)
    _refuse_other_settings(runs)
    _refuse_other_protocols(runs)
    runs = _with_distinct_names(runs)
    return Results(
        created=runs[-1].created,
        profile=runs[-1].profile,
        corpus=runs[-1].corpus,
        settings={
            key: values[0] if len(values) == 1 else values
            for key, values in _distinct_values(run.settings for run in runs).items()
        },
        versions=_joined(run.versions for run in runs),
        hardware=_joined(run.hardware for run in runs),
        lineages=_lineages(runs),
        models=_models(runs),
        tasks=tasks,
        cases=_cases(runs),
    )


def _tasks(runs: Sequence[Results]) -> dict[str, TaskRecord]:
    tasks: dict[str, TaskRecord] = {}
    for number, run in enumerate(runs, 1):
        for name, task in run.tasks.items():
            earlier = tasks.setdefault(name, task)
            if task.fingerprint != earlier.fingerprint:
                raise _refusal(number, f"the data of task {name!r}")
            if task.items != earlier.items:
                raise _refusal(number, f"the test items of task {name!r}")
    return tasks


def _refuse_other_settings(runs: Sequence[Results]) -> None:
    """Runs that have no task in common would still be pooled, so their settings must agree."""
    # Settings that no protocol names, such as the list of models, do not bear on the figures.
    binding = {key for run in runs for case in run.cases for key in case.protocol}
    first, *later = (
        {key: value for key, value in run.settings.items() if key in binding}
        | {"profile": run.profile, "corpus": run.corpus}
        for run in runs
    )
    for number, settings in enumerate(later, 2):
        if differing := differences(settings, first):
            raise _refusal(number, differing)


def _refuse_other_protocols(runs: Sequence[Results]) -> None:
    earlier: dict[tuple[str, str], list[dict[str, str]]] = defaultdict(list)
    for number, run in enumerate(runs, 1):
        measured = [case for case in run.cases if case.measurements]
        for case in measured:
            protocols = earlier[case.task, case.variant]
            if protocols and case.protocol not in protocols:
                differing = differences(case.protocol, protocols[0])
                raise _refusal(number, f"{differing}, for {case.variant} on {case.task}")
        for case in measured:
            earlier[case.task, case.variant].append(case.protocol)


def _refusal(number: int, what: str) -> FvbenchError:
    return FvbenchError(f"cannot merge run {number}: it differs from an earlier one in {what}")


def _with_distinct_names(runs: Sequence[Results]) -> list[Results]:
    weights = defaultdict(set)
    for run in runs:
        for name, model in run.models.items():
            weights[name].add(model.weights)
    return [
        _renamed(
            run, {n: f"{n}@{m.weights[:8]}" for n, m in run.models.items() if len(weights[n]) > 1}
        )
        for run in runs
    ]


def _renamed(run: Results, names: Mapping[str, str]) -> Results:
    if not names:
        return run

    def new(name: str) -> str:
        return names.get(name, name)

    def renamed(case: Case) -> Case:
        rows = [row.model_copy(update={"source": new(row.source)}) for row in case.measurements]
        return case.model_copy(update={"model": new(case.model), "measurements": rows})

    return run.model_copy(
        update={
            "lineages": [list(map(new, lineage)) for lineage in run.lineages],
            "models": {
                new(n): m.model_copy(update={"name": new(n)}) for n, m in run.models.items()
            },
            "cases": list(map(renamed, run.cases)),
        }
    )


def _distinct_values(mappings: Iterable[Mapping[str, JsonValue]]) -> dict[str, list[JsonValue]]:
    values: dict[str, list[JsonValue]] = defaultdict(list)
    for mapping in mappings:
        for key, value in mapping.items():
            if value not in values[key]:
                values[key].append(value)
    return values


def _joined(mappings: Iterable[Mapping[str, str]]) -> dict[str, str]:
    return {key: ", ".join(map(str, values)) for key, values in _distinct_values(mappings).items()}


def _lineages(runs: Sequence[Results]) -> list[list[str]]:
    lineages = dict.fromkeys(tuple(lineage) for run in runs for lineage in run.lineages)
    related = {model for lineage in lineages if len(lineage) > 1 for model in lineage}
    return [list(each) for each in lineages if len(each) > 1 or related.isdisjoint(each)]


def _models(runs: Sequence[Results]) -> dict[str, ModelRecord]:
    models: dict[str, ModelRecord] = {}
    for run in runs:
        for name, later in run.models.items():
            models[name] = _combined_model(models[name], later) if name in models else later
    return models


def _combined_model(earlier: ModelRecord, later: ModelRecord) -> ModelRecord:
    both = (earlier, later)
    extractions = {(e.task, e.presentation, e.length): e for m in both for e in m.extractions}
    overlaps = {overlap.presentations: overlap for m in both for overlap in m.overlaps}
    return later.model_copy(
        update={
            "head_maps": earlier.head_maps | later.head_maps,
            "overlaps": list(overlaps.values()),
            "extractions": list(extractions.values()),
            "copyable": earlier.copyable | later.copyable,
        }
    )


def _cases(runs: Sequence[Results]) -> list[Case]:
    cases: dict[tuple[str, str, str], Case] = {}
    for run in runs:
        in_run = {model for lineage in run.lineages for model in lineage}
        for case in run.cases:
            key = case.model, case.task, case.variant
            # Two lineages from one base share its transfer case; each has only its own sources.
            earlier = cases[key].measurements if key in cases else []
            kept = [row for row in earlier if row.source and row.source not in in_run]
            cases[key] = case.model_copy(update={"measurements": kept + case.measurements})
    return list(cases.values())
