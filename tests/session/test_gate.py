import shutil

import pytest

from fvbench.results.baseline import Baseline
from tests.study.studies import damage

FAILED = pytest.ExitCode.TESTS_FAILED
FEW = "-k", "base and joint and not tuned"


@pytest.fixture
def gated(project, undisturbed):
    """A project with the undisturbed run's store and baseline."""
    for name in ("store", "reports"):
        shutil.copytree(undisturbed.folder / name, project.folder / name)
    return project


def baseline(project):
    return Baseline.load(project.folder / "reports" / "baseline.json")


def two_threads():
    import torch

    torch.set_num_threads(2)


@pytest.mark.slow
def test_a_rerun_at_another_thread_count_passes(gated):
    result = gated.run("--fv-cache=other", "-v", *FEW, before=two_threads)
    assert result.ret == 0
    assert gated.computed()
    result.stdout.fnmatch_lines(["*test_across_tasks[[]base-joint[]] PASSED*", "gate: 5 passed"])


def test_weights_damaged_in_place_fail(gated):
    damage(gated.toy.base)
    result = gated.run("-k", "demo-twice")
    assert result.ret == FAILED
    result.stdout.fnmatch_lines(["*was measured, now left out: demo: accuracy*"])
    result.stdout.fnmatch_lines(["FAILED *test_steering[[]base-animal-demo-twice*"])
    result.stdout.no_fnmatch_line("FAILED *post-*")


def test_a_drop_too_small_for_one_task_fails_across_tasks(gated):
    """Vectors that stop working on ten items of each task."""
    gated.write(
        "conftest.py",
        "from fvbench.method import evaluation\n"
        "bits = evaluation.bits\n"
        "evaluation.bits = lambda outcomes: '0' * 10 + bits(outcomes)[10:]\n",
    )
    for entry in (gated.folder / "store").rglob("measured-*"):
        entry.unlink()
    result = gated.run("-k", "base and demo-twice")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*old 1.000, new 0.444*2 of 2 tasks fell*", "FAILED *across*"])


def test_another_seed_is_neither_a_pass_nor_a_regression(gated):
    result = gated.run("--fv-set=seed=1", "-k", "base and demo-twice")
    assert result.ret == FAILED
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["SKIPPED*not comparable: the baseline differs in seed*"])


def test_a_default_baseline_of_other_tasks_says_that_it_gates_nothing(gated):
    result = gated.run("--fv-task=animal", "-k", "base and demo-twice")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["baseline: *not comparable*nothing is gated"])


def test_updating_a_selection_keeps_the_rest(gated):
    old = baseline(gated)
    assert (
        gated.run("--fv-set=seed=1", "--fv-update-baseline", "-k", "base-animal-demo-tw").ret == 0
    )
    changed = [a.key for a, b in zip(old.cases, baseline(gated).cases, strict=True) if a != b]
    assert changed == [("base", "animal", "demo-twice")]


def test_a_new_checkpoint_is_held_against_another_models_entries(gated):
    late = shutil.copytree(gated.toy.post, gated.folder / "late")
    flags = "--fv-model=base,late", "--fv-baseline-model=post", "-k", "late-animal-joint-tuned"
    gated.run(*flags).stdout.fnmatch_lines(["gate: 1 passed"])
    damage(late)
    gated.run(*flags).assert_outcomes(failed=1)
    mistyped = gated.run(*flags, "--fv-baseline-model=pots")
    mistyped.stdout.fnmatch_lines(["ERROR: unknown baseline model 'pots'*'post'"])


def test_an_asked_for_baseline_without_the_model_is_refused(gated):
    shutil.copytree(gated.toy.post, gated.folder / "late")
    result = gated.run("--fv-model=late", "--fv-baseline=reports/baseline.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["ERROR: *has none of this run's models*--fv-baseline-model"])
