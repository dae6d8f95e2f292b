"""A run's results together with the earlier ones in its reports folder."""

import contextlib

from fvbench.checkpoints import identity
from fvbench.errors import FvbenchError
from fvbench.results.merge import merge
from fvbench.results.records import Results


def continued(earlier: Results, later: Results) -> Results:
    """The later run, with the earlier one's other cases if they are of the same study."""
    if (earlier.tasks, earlier.versions) == (later.tasks, later.versions):
        with contextlib.suppress(FvbenchError):  # other settings
            both = merge([_still_valid(earlier, later), later])
            return both.model_copy(update={"settings": later.settings})
    return later


def holds_all_of(later: Results, earlier: Results) -> bool:
    """Whether every earlier measurement stands unchanged in the later results."""
    return _measurements(earlier) <= _measurements(later)


def _still_valid(earlier: Results, later: Results) -> Results:
    """Without errors, and without what came from models that have changed since."""
    now = {identity(name): (m.weights, m.bos_token, m.filter) for name, m in later.models.items()}
    then = {name: (m.weights, m.bos_token, m.filter) for name, m in earlier.models.items()}
    valid = {name for name in then if now.get(identity(name), then[name]) == then[name]}
    cases = []
    for case in earlier.cases:
        rows = [row for row in case.measurements if not row.source or row.source in valid]
        if case.model in valid and not case.error and (rows or not case.measurements):
            cases.append(case.model_copy(update={"measurements": rows}))
    lineages = ([name for name in lineage if name in valid] for lineage in earlier.lineages)
    return earlier.model_copy(
        update={
            "cases": cases,
            "models": {name: model for name, model in earlier.models.items() if name in valid},
            "lineages": list(filter(None, lineages)),
        }
    )


def _measurements(results: Results) -> set[tuple[object, ...]]:
    """Each with all that it means. A model is known by its weights, whatever it is called."""
    weights = {name: model.weights for name, model in results.models.items()}
    return {
        (
            *(weights.get(name, name) for name in (case.model, row.source)),
            *(case.task, case.variant, protocol),
            row.model_dump_json(exclude={"source"}),
        )
        for case in results.cases
        for protocol in [repr(sorted(case.protocol.items()))]
        for row in case.measurements
    }
