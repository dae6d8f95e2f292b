"""How the comparisons behind a claim become a verdict."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from fvbench.results.intervals import Estimate

Conclusion = Literal["supported", "contradicted", "inconclusive"]
Comparisons = Mapping[str, Estimate | None]
"""Differences that a claim expects above zero, by label. None where the data is missing."""

NEGLIGIBLE = 0.02
"""A gain whose whole interval lies below this is no gain. Otherwise no tie could contradict."""


class Judgement(NamedTuple):
    estimate: Estimate | None
    verdict: Conclusion
    reason: str
    details: Mapping[str, Estimate | str | None]


def holds(gain: Estimate | None) -> bool:
    return gain is not None and gain.low > 0 and gain.high >= NEGLIGIBLE


def fails(gain: Estimate | None) -> bool:
    return gain is not None and gain.high < NEGLIGIBLE


def decide(claims: Comparisons, controls: Comparisons) -> tuple[Conclusion, str]:
    """A verdict and its reason. A control can withhold support, but cannot contradict."""
    if refuted := [label for label, gain in claims.items() if fails(gain)]:
        return "contradicted", f"no gain: {'; '.join(refuted)}"
    if missing := [label for label, gain in claims.items() if gain is None]:
        return "inconclusive", f"not measured: {'; '.join(missing)}"
    measured = {**claims, **{label: gain for label, gain in controls.items() if gain is not None}}
    if unclear := [label for label, gain in measured.items() if not holds(gain)]:
        return "inconclusive", f"no clear gain: {'; '.join(unclear)}"
    absent = [label for label in controls if label not in measured]
    caveat = f" (not measured: {'; '.join(absent)})" if absent else ""
    return "supported", f"every comparison shows a gain{caveat}"
