"""Small records with outcomes that a test chooses."""

from fvbench.results.records import Case, Measurement
from tests.results.synthetic import synthetic_results


def right(count, n=100):
    """The first `count` of `n` items are right."""
    return "1" * count + "0" * (n - count)


def row(steered, **fields):
    defaults = {
        "setting": "zero-shot",
        "layer_rule": "third",
        "layers": [11],
        "head_count": 20,
        "norm_ratio": 0.5,
        "unsteered": "0" * len(steered),
    }
    given = defaults | fields
    whole = {"whole_steered": steered, "whole_unsteered": given["unsteered"]}
    return Measurement(steered=steered, **whole | given)


def case(*rows, **fields):
    defaults = {"model": "a", "task": "t", "variant": "demo", "protocol": {"seed": "42"}}
    return Case(measurements=list(rows), **defaults | fields)


def results(*cases, models=("a",), **fields):
    made_up = synthetic_results(models=models, tasks=0)
    return made_up.model_copy(update={"cases": list(cases), **fields})
