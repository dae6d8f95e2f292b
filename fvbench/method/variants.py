"""Variants as rows of data: which heads, whose means, how combined."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Part:
    """One function vector: the heads of one presentation, with the means of one presentation."""

    heads: str
    means: str
    which: Literal["top", "bottom", "least", "random"] = "top"
    task: Literal["own", "other"] = "own"
    """With "other", the variant has rows for each of several unrelated tasks of the suite."""


@dataclass(frozen=True)
class Variant:
    name: str
    parts: tuple[Part, ...]
    """The vectors that are added; two can be swept over pairs of layers."""
    control: bool = False
    """Not expected to steer, so the gate never fails it for doing badly."""
    tuned: bool = False
    """Head count, scale and where steering stops are chosen along with the layer."""
    scale: float = 1.0
    reshape: Literal["", "random-direction", "norm-of-first"] = ""
    transfer: Literal["", "to-base", "to-later"] = ""
    """Takes heads and means from each other model of the lineage."""
    every_token: bool = True
    """Steering goes on at each generated token, as in the paper. Else it stops after the prompt."""

    @property
    def presentations(self) -> set[str]:
        return {name for part in self.parts for name in (part.heads, part.means)}


DEMO = Part("demo", "demo")
INSTRUCTION = Part("instruction", "instruction")

_VARIANTS = (
    Variant("demo", (DEMO,)),
    Variant("instruction", (INSTRUCTION,)),
    Variant("joint", (DEMO, INSTRUCTION)),
    Variant("demo-twice", (DEMO, DEMO)),
    Variant("instruction-twice", (INSTRUCTION, INSTRUCTION)),
    Variant("instruction-heads-demo-means", (Part("instruction", "demo"),)),
    Variant("demo-heads-instruction-means", (Part("demo", "instruction"),)),
    Variant("transfer", (INSTRUCTION,), transfer="to-base"),
    Variant("transfer-across", (INSTRUCTION,), transfer="to-later"),
    Variant("demo-tuned", (DEMO,), tuned=True),
    Variant("instruction-tuned", (INSTRUCTION,), tuned=True),
    Variant("joint-tuned", (DEMO, INSTRUCTION), tuned=True),
    Variant("demo-bottom", (Part("demo", "demo", "bottom"),), control=True),
    Variant("instruction-bottom", (Part("instruction", "instruction", "bottom"),), control=True),
    Variant("demo-least", (Part("demo", "demo", "least"),), control=True),
    Variant("instruction-least", (Part("instruction", "instruction", "least"),), control=True),
    Variant("random-direction", (DEMO,), control=True, reshape="random-direction"),
    Variant("random-heads", (Part("demo", "demo", "random"),), control=True),
    Variant("wrong-task", (Part("demo", "demo", task="other"),), control=True),
    Variant(
        "instruction-random-direction", (INSTRUCTION,), control=True, reshape="random-direction"
    ),
    Variant("instruction-random-heads", (replace(INSTRUCTION, which="random"),), control=True),
    Variant("instruction-wrong-task", (replace(INSTRUCTION, task="other"),), control=True),
    Variant("joint-rescaled", (DEMO, INSTRUCTION), control=True, reshape="norm-of-first"),
)


def variants_of(presentations: Sequence[str]) -> list[Variant]:
    """The rows above that these presentations allow, and cross-steering for every pair."""
    rows = {row.name: row for row in _VARIANTS if row.presentations <= set(presentations)}
    for heads, means in itertools.product(presentations, repeat=2):
        name = heads if heads == means else f"{heads}-heads-{means}-means"
        rows.setdefault(name, Variant(name, (Part(heads, means),)))
    return list(rows.values())
