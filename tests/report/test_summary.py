import re

from fvbench.report.summary import summary
from tests.report.runs import case, row, run_of
from tests.results.synthetic import synthetic_results


def test_variants_come_best_first_with_their_delta_and_task_count():
    text = summary(
        run_of(
            case("a", "x", "demo", row(1, unsteered=4)),
            case("a", "x", "joint", row(9, unsteered=4)),
            case("a", "y", "joint", row(7, unsteered=0)),
        )
    )
    assert re.search(
        r"joint +0.80 +0.20 +\+0.60 \[.*\] +0.80 +2\ndemo +0.10 +0.40 +-0.30 \[.*\] +0.10 +1", text
    )


def test_whole_answers_lead_and_first_tokens_stand_beside_them():
    text = summary(run_of(case("a", "x", "demo", row(9, whole_steered="1100000000"))))
    assert "zero-shot whole-answer accuracy" in text
    assert re.search(r"demo +0.20 +0.00 +\+0.20 \[.*\] +0.90 +1", text)


def test_a_leaking_split_is_named_with_its_share():
    results = run_of(case("a", "x", "demo", row(1)))
    results.tasks["x"].leaked = 0.26
    assert summary(results).endswith("in another case, or reversed: x 26%.")


def test_omissions_are_brief_and_never_hide_an_error():
    skipped = [case("a", f"task-{n}", "demo", left_out=[f"only {n} right"]) for n in range(9)]
    text = summary(run_of(*skipped, case("a", "z", "joint", error="out of memory")))
    assert "Left out joint on z: error: out of memory" in text
    assert "Left out demo on task-0: only 0 right" in text
    assert "task-8" not in text
    assert "all 10 reasons" in text


def test_only_tasks_where_copying_mostly_wins_are_flagged():
    results = run_of(case("a", "x", "demo", row(1)))
    results.models["a"].copyable = {"half": 0.5, "most": 0.6}
    assert summary(results).endswith("first token on most items of: most.")


def test_long_names_and_reasons_fit_in_100_columns():
    results = synthetic_results(["m" * 150, "n" * 150], ["t" * 120, "u" * 120], items=10)
    results.cases[0].left_out = ["why " * 200]
    assert max(map(len, summary(results).splitlines())) <= 100
