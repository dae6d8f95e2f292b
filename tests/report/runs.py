"""Small runs with outcomes chosen by the test, and helpers to read reports back."""

import os
import shutil

import pytest

from fvbench.results.records import Case, Measurement
from tests.results.synthetic import synthetic_results

ITEMS = 10
HOSTILE = ["<script>alert(1)</script>", "a|b", "50%_x", "=1+1", r"$\oops$ & *b* [c](d)"]


def row(right, unsteered=0, **fields):
    """The first `right` of ten items are right."""
    usual = {"setting": "zero-shot", "layer_rule": "third", "layers": [8], "head_count": 20}
    steered, clean = (("1" * count).ljust(ITEMS, "0") for count in (right, unsteered))
    whole = {"whole_steered": steered, "whole_unsteered": clean}
    return Measurement(**usual | whole | fields, norm_ratio=0.5, steered=steered, unsteered=clean)


def case(model, task, variant, *rows, **fields):
    return Case(model=model, task=task, variant=variant, measurements=list(rows), **fields)


def run_of(*cases):
    """These cases alone, with a made-up record for each model and task that they name."""
    models, tasks = (
        list(dict.fromkeys(getattr(c, key) for c in cases)) for key in ("model", "task")
    )
    results = synthetic_results(models, tasks, ITEMS)
    results.cases = list(cases)
    return results


def hostile_run():
    results = synthetic_results(HOSTILE[:2], HOSTILE[2:], ITEMS)
    script = HOSTILE[0]
    results.corpus = results.hardware["device"] = script
    results.cases[0].left_out = [script]
    instruction = results.models[script].extractions[1].instructions[0]
    instruction.text, instruction.twins = script, {script: [script]}
    return results


def program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
    return path
