import re

import pytest

from fvbench.errors import FvbenchError
from fvbench.report.compare import compare
from tests.report.runs import case, row, run_of
from tests.results.synthetic import synthetic_results


def squeezed(runs):
    return re.sub(" +", " ", compare(runs))


def test_the_same_name_is_paired_item_by_item_on_shared_tasks():
    old = run_of(case("m", "x", "demo", row(9)), case("m", "y", "demo", row(0)))
    text = squeezed({"old": old, "new": run_of(case("m", "x", "demo", row(2)))})
    assert re.search(
        r"\| demo \| zero-shot \| 1 \| 0.90 \| 0.20 \| -0.70 \[-.*, -.*\] \| lower", text
    )
    assert "only old: m measured, of demo on y" in text
    assert "| old: m | 0.90 |\n| new: m | 0.20 |" in text


def test_only_lengths_that_both_measured_are_paired():
    old = run_of(case("m", "x", "instruction", row(5, length="short"), row(0, length="long")))
    new = run_of(case("other", "x", "instruction", row(5, length="short")))
    assert "| 0.50 | 0.50 | +0.00 [" in squeezed({"A": old, "B": new})


def test_another_protocol_is_not_comparable_and_gives_no_number():
    old, new = (run_of(case("m", "x", "demo", row(9), protocol={"seed": s})) for s in "12")
    text = squeezed({"A": old, "B": new})
    assert "x: not comparable, because of seed (was 1, now 2)" in text
    assert "0.90" not in text
    assert "of 20" not in text


def test_a_task_with_other_data_does_not_block_the_rest():
    old, new = (
        run_of(
            case("m", "x", "demo", row(right), protocol={"data": data}),
            case("m", "y", "demo", row(5)),
        )
        for right, data in ((9, "a"), (1, "b"))
    )
    text = squeezed({"A": old, "B": new})
    assert "| demo | zero-shot | 1 | 0.50 | 0.50 |" in text
    assert "x: not comparable" in text


def test_one_run_with_a_lineage_gives_differences_curves_and_drift():
    results = run_of(*(case(m, "x", "demo", row(n)) for m, n in (("a", 1), ("b", 4), ("c", 8))))
    steps = {"a": ([1, 0], [0, 1, 2]), "b": ([3, 4], [1, 2, 3]), "c": ([-3, -4], [3, 4, 5])}
    for model, (vector, layers) in steps.items():
        results.models[model].extractions[0].vector = vector
        results.models[model].head_maps["demo"].top = [(layer, 0) for layer in layers]
    text = squeezed({"run": results})
    assert re.findall("## (.) .new. against (.)", text) == [("b", "a"), ("c", "a")]
    assert "| a | 0.10 |\n| b | 0.40 |\n| c | 0.80 |" in text
    assert "| a | b | demo | 2 of 3 | 0.60 |" in text
    assert "| b | c | demo | 1 of 3 | -1.00 |" in text


def test_two_runs_of_a_lineage_pair_each_model_with_its_namesake():
    runs = {label: synthetic_results(["a", "b"], 1, 10, seed) for seed, label in enumerate("AB")}
    pairs = re.findall(r"## (.*) \(new\) against (.*) \(old\)", compare(runs))
    assert pairs == [("B: a", "A: a"), ("B: b", "A: b")]


def test_models_of_different_shapes_have_differences_but_no_drift():
    small, large = (run_of(case(name, "x", "demo", row(5))) for name in ("small", "large"))
    large.models["large"].layers += 1
    text = squeezed({"A": small, "B": large})
    assert "| +0.00 [" in text
    assert "not comparable: the models differ in shape" in text


def test_a_model_without_a_record_or_measurements_is_not_comparable():
    broken = run_of(case("m", "x", "demo", error="no weights"))
    broken.models = {}
    assert "not comparable" in compare({"A": run_of(case("m", "x", "demo", row(5))), "B": broken})


def test_one_model_alone_is_refused():
    with pytest.raises(FvbenchError, match="nothing to compare"):
        compare({"A": run_of(case("m", "x", "demo", row(5)))})
