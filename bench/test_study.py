"""The study. Each fixture is parametrized over the suite: see docs/suites.md."""

import pytest


def test_steering(fv_case, fv_run):
    """One variant's vector, added to one model, on one task's test items."""
    fv_run.verify(fv_case)


def test_across_tasks(fv_across_tasks, fv_run):
    """Against a baseline: a drop that is too small to show on any one task."""
    fv_run.verify_across_tasks(fv_across_tasks)


def test_finding(fv_finding):
    """A finding that does not hold is a result, not a failure."""
    if fv_finding.estimate is None:
        pytest.skip(fv_finding.reason)
