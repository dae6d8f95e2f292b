"""The decision rules of the findings about accuracy: 1, 2, 4 and 5."""

from collections.abc import Sequence
from itertools import pairwise

from fvbench.results.evidence import (
    Evidence,
    Side,
    Term,
    contrast,
    gain,
    gain_over_unsteered,
    prompted_accuracy,
    shared,
    steered_accuracy,
    unsteered_accuracy,
)
from fvbench.results.intervals import Estimate
from fvbench.results.judgement import Comparisons, Conclusion, Judgement, decide, fails, holds

_SINGLES = ("demo", "instruction")
_DEMO_MEANS = "instruction-heads-demo-means"
_INSTRUCTION_MEANS = "demo-heads-instruction-means"


def instructions_steer(evidence: Evidence, models: Sequence[str]) -> Judgement:
    (model,) = models
    instruction = evidence.side(model, "instruction")
    estimate = gain_over_unsteered(instruction)
    controls = {
        f"instruction - {name}": gain(instruction, evidence.side(model, name))
        for name in ("random-direction", "random-heads", "wrong-task")
    }
    details = {
        "tasks": _task_count(instruction),
        "unsteered accuracy": unsteered_accuracy(instruction),
        **_accuracies("instruction", instruction),
        **controls,
    }
    return Judgement(estimate, *decide({"instruction - unsteered": estimate}, controls), details)


def both_help(evidence: Evidence, models: Sequence[str]) -> Judgement:
    (model,) = models
    joint, *singles = shared(*(evidence.side(model, name) for name in ("joint", *_SINGLES)))
    alone = {f"joint - {n}": gain(joint, side) for n, side in zip(_SINGLES, singles, strict=True)}
    doubled = {
        f"joint - {name}-twice": gain(joint, evidence.side(model, f"{name}-twice"))
        for name in _SINGLES
    }
    rescaled = evidence.side(model, "joint-rescaled")
    # These two have one norm, so what is left between them is not amplification.
    controls = {"joint-rescaled - demo": gain(rescaled, evidence.side(model, "demo"))}
    details = {
        "tasks": _task_count(joint),
        **_accuracies("joint", joint),
        **alone,
        **doubled,
        "joint - joint-rescaled": gain(joint, rescaled),
        **controls,
    }
    over_the_better = min(filter(None, alone.values()), default=None)
    return Judgement(over_the_better, *decide(alone | doubled, controls), details)


def heads_serve_unequally(evidence: Evidence, models: Sequence[str]) -> Judgement:
    (model,) = models
    names = (*_SINGLES, _DEMO_MEANS, _INSTRUCTION_MEANS)
    demo, instruction, demo_means, instruction_means = shared(
        *(evidence.side(model, name) for name in names)
    )
    estimate = contrast(
        [Term(1, demo_means), Term(-1, demo), Term(-1, instruction_means), Term(1, instruction)]
    )
    direct = gain(demo_means, instruction_means)
    regular = {
        "demo - unsteered": gain_over_unsteered(demo),
        "instruction - unsteered": gain_over_unsteered(instruction),
    }
    details = {
        "tasks": _task_count(demo),
        **_accuracies(_DEMO_MEANS, demo_means),
        **_accuracies(_INSTRUCTION_MEANS, instruction_means),
        f"{_DEMO_MEANS} - demo": gain(demo_means, demo),
        f"{_INSTRUCTION_MEANS} - instruction": gain(instruction_means, instruction),
        f"{_DEMO_MEANS} - {_INSTRUCTION_MEANS}": direct,
        **regular,
    }
    if estimate is None:
        return Judgement(None, "inconclusive", f"no task has all of {', '.join(names)}", details)
    return Judgement(estimate, *_decide_asymmetry(estimate, direct, regular), details)


def _decide_asymmetry(
    losses: Estimate, direct: Estimate | None, regular: Comparisons
) -> tuple[Conclusion, str]:
    # The stronger FV has more to lose, and also leaves more behind. The two comparisons are
    # therefore biased in opposite directions, and only their agreement decides.
    if idle := [label for label, estimate in regular.items() if not holds(estimate)]:
        return "inconclusive", f"nothing to lose by swapping heads: {'; '.join(idle)}"
    if holds(losses) and holds(direct):
        return "supported", "demonstration means lose less by swapping heads, and end higher"
    if fails(losses) and fails(direct):
        return (
            "contradicted",
            "demonstration means neither lose less by swapping heads nor end higher",
        )
    return "inconclusive", "the losses and the final accuracies do not clearly agree"


def post_training_transfers(evidence: Evidence, models: Sequence[str]) -> Judgement:
    if len(models) < 2:
        reason = "needs a lineage: a base model and at least one later checkpoint"
        return Judgement(None, "inconclusive", reason, {})
    base, last = models[0], models[-1]
    own = {model: evidence.side(model, "instruction") for model in models}
    transfer = evidence.side(base, "transfer", last)
    estimate = gain(transfer, own[base])
    claims = {
        f"transfer from {last} - unsteered": gain_over_unsteered(transfer),
        f"transfer from {last} - the base model's own": estimate,
        f"instruction: {last} - {base}": gain(own[last], own[base]),
    }
    earlier = {
        f"transfer from {model} - the base model's own": gain(
            evidence.side(base, "transfer", model), own[base]
        )
        for model in models[1:-1]
    }
    details = {
        "tasks": _task_count(shared(transfer, own[base])[0]),
        **claims,
        **earlier,
        **_along_lineage(own),
    }
    return Judgement(estimate, *decide(claims, {}), details)


def _along_lineage(own: dict[str, Side]) -> dict[str, Estimate | str | None]:
    """Each checkpoint's accuracy and each step's gain, all on the same tasks."""
    measured = {model: side for model, side in own.items() if side}
    if not measured:
        return {}
    sides = dict(zip(measured, shared(*measured.values()), strict=True))
    return {
        "tasks along the lineage": _task_count(next(iter(sides.values()))),
        **{f"instruction accuracy of {model}": steered_accuracy(sides[model]) for model in sides},
        **{f"step: {new} - {old}": gain(sides[new], sides[old]) for old, new in pairwise(sides)},
    }


def _accuracies(variant: str, side: Side) -> Comparisons:
    return {
        f"{variant} accuracy": steered_accuracy(side),
        f"{variant} accuracy on prompted items": prompted_accuracy(side),
    }


def _task_count(side: Side) -> str:
    return str(len(side))
