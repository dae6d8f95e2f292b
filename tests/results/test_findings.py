import itertools

import pytest

from fvbench.errors import FvbenchError
from fvbench.results.findings import FINDINGS, all_findings, judge
from tests.results.builders import case, results, right, row
from tests.results.synthetic import LEVELS, synthetic_results

DEMO_MEANS, INSTRUCTION_MEANS = "instruction-heads-demo-means", "demo-heads-instruction-means"


def finding(number, counts):
    """Judge one task of 100 items, given how many each variant gets right."""
    cases = [case(row(right(count)), variant=name) for name, count in counts.items()]
    return judge(results(*cases), number, ["a"])


def overlap(shared, halves=(17, 17)):
    run = results()
    tops = {
        "demo": [(2, head) for head in range(10)] + [(4, head) for head in range(10)],
        "instruction": [(layer, 11) for layer in range(20)],
    }
    tops["instruction"][:shared] = tops["demo"][:shared]
    for (name, top), half in zip(tops.items(), halves, strict=True):
        heads = run.models["a"].head_maps[name]
        heads.top, heads.split_half_shared = top, half
    run.models["a"].overlaps[0].cosines = [0.2, 0.6][:shared]
    return judge(run, 3, ["a"])


def lineage(own, transfer):
    """Both parts of finding 5."""
    cases = [case(row(right(n)), model=model, variant="instruction") for model, n in own.items()]
    cases.append(case(*(row(right(n), source=m) for m, n in transfer.items()), variant="transfer"))
    return [judge(results(*cases, models="abc"), part, "abc") for part in ("5a", "5b")]


def test_all_findings_for_every_subject():
    run = synthetic_results(models=["a", "b"], tasks=6, items=200)
    found = all_findings(run)
    assert [(each.number, each.subject) for each in found] == [
        *((number, model) for number in (1, 2, 3, 4) for model in "ab"),
        *[(5, "a,b")] * 2,
    ]
    assert {each.verdict for each in found} == {"supported"}
    assert found[-1] == judge(run, "5b", ["a", "b"])
    assert [claim.scope for claim in FINDINGS] == ["model"] * 4 + ["lineage"] * 2
    for each in found:
        assert (each.tasks, each.seeds) == (list(run.tasks), [42])
        assert each.reason.endswith(f"(on {', '.join(run.tasks)}; seed 42)")


@pytest.mark.parametrize("models", [["a"], ["a", "b"]])
def test_models_that_never_loaded_are_inconclusive(models):
    run = results(case(error="no such model"), models=models)
    run.models = {}
    for each in all_findings(run):
        assert (each.estimate, each.verdict) == (None, "inconclusive")
        assert each.reason


def test_no_missing_variant_raises_or_contradicts():
    run = synthetic_results(tasks=2, items=200)
    for variant in {each.variant for each in run.cases}:
        rest = run.model_copy(update={"cases": [c for c in run.cases if c.variant != variant]})
        assert "contradicted" not in {each.verdict for each in all_findings(rest)}


def test_misuse():
    with pytest.raises(FvbenchError, match="no finding 6"):
        judge(results(), 6, ["a"])
    with pytest.raises(FvbenchError, match="about one model"):
        judge(results(), 1, ["a", "b"])


def test_only_zero_shot_at_a_third_counts():
    rows = row(right(30)), row(right(90), setting="shuffled"), row(right(80), layer_rule="tuned")
    assert judge(results(case(*rows, variant="instruction")), 1, ["a"]).estimate.value == 0.3


def test_sides_are_compared_on_shared_tasks_and_lengths():
    run = results(
        case(row(right(50), length="short"), row(right(90), length="long"), variant="instruction"),
        case(row(right(10), length="long"), variant="instruction", task="u"),
        case(row(right(20), length="short"), variant="instruction-wrong-task"),
        case(row(right(99), length="short"), variant="instruction-wrong-task", task="u"),
        case(row(right(10)), variant="instruction-random-heads"),
    )
    found = judge(run, 1, ["a"])
    assert found.estimate.value == pytest.approx((0.7 + 0.1) / 2)
    assert found.details["instruction - instruction-wrong-task"].value == pytest.approx(0.3)
    assert found.details["instruction - instruction-random-heads"].value == pytest.approx(0.6)


def test_the_wrong_task_is_the_mean_of_its_donors():
    donors = row(right(40), donor="u"), row(right(10), donor="v"), row(right(10), donor="w")
    run = results(
        case(row(right(50)), variant="instruction"), case(*donors, variant="instruction-wrong-task")
    )
    details = judge(run, 1, ["a"]).details
    assert details["instruction - instruction-wrong-task"].value == pytest.approx(0.3)


def test_accuracy_on_prompted_items():
    rows = row("1001", prompted="1100", length="short"), row("0011", prompted="1010", length="long")
    details = judge(results(case(*rows, variant="instruction")), 1, ["a"]).details
    assert details["instruction accuracy on prompted items"].value == (0.5 + 0 + 1) / 3


@pytest.mark.parametrize("control", ["random-direction", "random-heads", "wrong-task"])
def test_a_control_that_steers_as_well_withholds_support(control):
    assert finding(1, {"instruction": 40, control: 40}).verdict == "supported"  # of the demo FV
    control = f"instruction-{control}"
    assert finding(1, {"instruction": 40, control: 5}).verdict == "supported"
    found = finding(1, {"instruction": 40, control: 40})
    assert (found.verdict, found.reason) == (
        "inconclusive",
        f"no clear gain: instruction - {control} (on t; seed 42)",
    )


def test_support_names_the_controls_that_are_missing():
    assert (
        "not measured: instruction - instruction-random-d" in finding(1, {"instruction": 40}).reason
    )


@pytest.mark.parametrize(("items", "verdict"), [(40, "inconclusive"), (400, "contradicted")])
def test_no_effect_contradicts_only_with_enough_items(items, verdict):
    assert (
        judge(results(case(row("0" * items), variant="instruction")), 1, ["a"]).verdict == verdict
    )


@pytest.mark.parametrize(
    ("changed", "verdict"),
    [
        ({}, "supported"),
        ({"demo-twice": 80}, "inconclusive"),
        ({"demo-twice": 95}, "contradicted"),
        ({"instruction-twice": 95}, "contradicted"),
        ({"joint-rescaled": 50}, "inconclusive"),
    ],
)
def test_joint_against_amplification(changed, verdict):
    singles = {"demo": 50, "instruction": 30, "demo-twice": 60, "instruction-twice": 40}
    found = finding(2, {"joint": 80, "joint-rescaled": 70} | singles | changed)
    assert (found.verdict, found.estimate.value) == (verdict, pytest.approx(0.3))


def test_joint_needs_the_doubled_variants():
    found = finding(2, {"joint": 80, "demo": 50, "instruction": 30})
    assert found.verdict == "inconclusive"
    assert found.reason.startswith("not measured: joint - demo-twice")


@pytest.mark.parametrize(
    ("shared", "halves", "verdict"),
    [
        (0, (17, 17), "supported"),
        (7, (17, 15), "supported"),
        (9, (17, 17), "inconclusive"),
        (2, (17, 10), "inconclusive"),
        (2, (17, None), "inconclusive"),
        (16, (17, 17), "contradicted"),
    ],
)
def test_head_overlap_against_its_ceiling(shared, halves, verdict):
    found = overlap(shared, halves)
    assert (found.verdict, found.estimate.value) == (verdict, shared / 20)


def test_head_overlap_details():
    from scipy.stats import hypergeom

    details = overlap(4).details
    assert details["expected by chance"] == "1.4 of 20"
    assert details["chance of sharing as many"] == f"{hypergeom.sf(3, 24 * 12, 20, 20):.2g}"
    assert details["mean layer of demo heads"] == "3.0"
    assert details["mean cosine on shared heads"] == "0.40"


@pytest.mark.parametrize(
    ("counts", "value", "verdict"),
    [
        ((60, 60, 50, 20), 0.3, "supported"),
        ((60, 60, 20, 50), -0.3, "contradicted"),
        ((80, 20, 40, 10), -0.3, "inconclusive"),
        ((60, 1, 0, 20), -0.79, "inconclusive"),
    ],
    ids=["as published", "reversed", "both halve", "no instruction effect"],
)
def test_incongruent_vectors(counts, value, verdict):
    names = "demo", "instruction", DEMO_MEANS, INSTRUCTION_MEANS
    found = finding(4, dict(zip(names, counts, strict=True)))
    assert (found.verdict, found.estimate.value) == (verdict, pytest.approx(value))


def test_post_training():
    steers, found = lineage({"a": 20, "b": 45, "c": 60}, {"b": 40, "c": 55})
    assert (found.verdict, found.estimate.value) == ("supported", pytest.approx(0.35))
    assert (steers.verdict, steers.estimate.value) == ("supported", pytest.approx(0.55))
    assert found.details["transfer from b - the base model's own"].value == pytest.approx(0.2)
    assert found.details["step: c - b"].value == pytest.approx(0.15)
    assert found.details["instruction accuracy of b"].value == pytest.approx(0.45)


@pytest.mark.parametrize(
    ("own", "transfer", "verdicts"),
    [
        ({"a": 40, "c": 10}, {"c": 13}, ["supported", "contradicted"]),
        ({"a": 40, "c": 60}, {"c": 10}, ["supported", "inconclusive"]),
        ({"a": 40, "c": 10}, {"c": 60}, ["supported", "inconclusive"]),
        ({"a": 40, "c": 60}, {"b": 60}, ["inconclusive", "inconclusive"]),
        ({"c": 60}, {"c": 60}, ["supported", "inconclusive"]),
    ],
)
def test_the_two_claims_about_post_training_are_judged_apart(own, transfer, verdicts):
    assert [each.verdict for each in lineage(own, transfer)] == verdicts


def verdicts(counts, unsteered=0, items=2000):
    """Of a lineage in which every variant gets `counts["else"]` right, unless it has its own."""
    cases = []
    for model, variant in itertools.product("ab", LEVELS):
        count = counts.get((model, variant), counts.get(variant, counts["else"]))
        source = "b" * (variant == "transfer")
        one = row(right(count, items), unsteered=right(unsteered, items), source=source)
        cases.append(case(one, model=model, variant=variant))
    found = all_findings(results(*cases, models="ab"))
    return {each.label: each for each in reversed(found)}


def test_where_every_vector_is_perfect_nothing_is_contradicted():
    found = verdicts({"else": 2000})
    for label in ("2", "4", "5b"):
        assert found[label].verdict == "inconclusive"
        assert found[label].reason.startswith("no room to differ")
    assert verdicts({"else": 2000}, unsteered=2000)["1"].verdict == "inconclusive"
    assert verdicts({"else": 2000, "joint": 1000})["2"].verdict == "contradicted"


def test_two_incongruent_vectors_that_do_nothing_have_no_room_to_differ():
    assert (
        verdicts({"else": 1200, DEMO_MEANS: 0, INSTRUCTION_MEANS: 1})["4"].verdict == "inconclusive"
    )


def test_a_vector_that_does_not_steer_its_own_model_contradicts_nothing():
    failed = verdicts({"else": 1200, ("b", "instruction"): 1, "transfer": 0})
    assert failed["5a"].verdict == failed["5b"].verdict == "inconclusive"
    assert verdicts({"else": 1200, "instruction": 0})["2"].verdict == "inconclusive"
    assert verdicts({"else": 1200, "transfer": 0})["5a"].verdict == "contradicted"


def test_top_heads_from_different_tasks_are_not_compared():
    run = results()
    run.models["a"].head_maps["demo"].tasks = ["t", "u"]
    assert judge(run, 3, ["a"]).reason == "the top heads come from different tasks"
