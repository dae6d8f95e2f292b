"""The five findings of Davidson et al. (2025), judged on saved results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fvbench.errors import FvbenchError
from fvbench.results import overlap_rule, steering_rules
from fvbench.results.evidence import Evidence
from fvbench.results.intervals import Estimate
from fvbench.results.judgement import Conclusion, Judgement
from fvbench.results.records import Results


@dataclass(frozen=True)
class Claim:
    number: int
    slug: str
    claim: str
    published: str
    scope: Literal["model", "lineage"]
    measure: str
    """What the estimate of its finding is."""
    rule: Callable[[Evidence, Sequence[str]], Judgement]


@dataclass(frozen=True)
class Finding:
    number: int
    claim: str
    subject: str
    """A model, or the models of a lineage joined by commas."""
    estimate: Estimate | None
    """None when the data is missing."""
    verdict: Conclusion
    reason: str
    details: dict[str, Estimate | str]
    """Further estimates and facts, by label. What was not measured is not here."""


FINDINGS = (
    Claim(
        number=1,
        slug="instructions-steer",
        claim="Instruction FVs raise zero-shot accuracy",
        published="Llama-3.2-3B-Instruct: from about 0.11 to 0.56",
        scope="model",
        measure="accuracy of instruction less unsteered",
        rule=steering_rules.instructions_steer,
    ),
    Claim(
        number=2,
        slug="both-help",
        claim="Both FVs together help, and doubling explains only part of it",
        published="Llama-3.2-3B-Instruct: about 0.79 with both",
        scope="model",
        measure="accuracy of joint less the better single FV",
        rule=steering_rules.both_help,
    ),
    Claim(
        number=3,
        slug="different-heads",
        claim="Demonstrations and instructions mostly use different heads",
        published="2 to 7 of the top 20 heads are shared",
        scope="model",
        measure="share of the top heads that both use",
        rule=overlap_rule.heads_differ,
    ),
    Claim(
        number=4,
        slug="asymmetric-heads",
        claim="Instruction heads serve demonstration FVs better than the reverse",
        published="Llama-3.2-3B-Instruct: about 0.42 against 0.20",
        scope="model",
        measure="accuracy lost on the other's heads: instruction means less demonstration means",
        rule=steering_rules.heads_serve_unequally,
    ),
    Claim(
        number=5,
        slug="post-training",
        claim="Post-trained instruction FVs steer the base model, and come from SFT and DPO",
        published="OLMo-2-7B base, SFT, DPO, final: about 0.56, 0.70, 0.76, 0.75",
        scope="lineage",
        measure="accuracy of transfer from the last checkpoint less the base model's own FV",
        rule=steering_rules.post_training_transfers,
    ),
)


def judge(results: Results, number: int, models: Sequence[str]) -> Finding:
    """One finding, for one model or for a lineage, as its scope says."""
    claim = next((claim for claim in FINDINGS if claim.number == number), None)
    if claim is None:
        raise FvbenchError(f"there is no finding {number}; they are 1 to {len(FINDINGS)}")
    if claim.scope == "model" and len(models) != 1:
        raise FvbenchError(f"finding {number} is about one model, not {len(models)}")
    return _finding(claim, Evidence(results), models)


def all_findings(results: Results) -> list[Finding]:
    """Every finding for every model or lineage, ordered by number."""
    evidence = Evidence(results)
    names = dict.fromkeys(model for lineage in results.lineages for model in lineage)
    subjects = {"model": [[name] for name in names], "lineage": results.lineages}
    return [
        _finding(claim, evidence, models) for claim in FINDINGS for models in subjects[claim.scope]
    ]


def _finding(claim: Claim, evidence: Evidence, models: Sequence[str]) -> Finding:
    estimate, verdict, reason, details = claim.rule(evidence, models)
    measured = {label: detail for label, detail in details.items() if detail is not None}
    return Finding(claim.number, claim.claim, ",".join(models), estimate, verdict, reason, measured)
