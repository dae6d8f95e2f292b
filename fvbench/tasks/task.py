"""A task and its split."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fvbench.hashing import digest

LENGTHS = {"short": 16, "long": 64}
"""The most tokens that an instruction of each length may have."""


class Pair(NamedTuple):
    input: str
    output: str


class Split(NamedTuple):
    train: list[Pair]
    test: list[Pair]


@dataclass(frozen=True)
class Task:
    name: str
    pairs: tuple[Pair, ...]
    origin: str
    chance: float
    instructions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Candidates under "short" and "long", in file order."""
    file: str = ""
    """Where the pairs were read from, for messages."""

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the pairs, however the file was saved."""
        return digest(self.pairs)

    @cached_property
    def split(self) -> Split:
        """The papers' split, taken over distinct inputs so that none falls on both sides."""
        by_input: dict[str, list[Pair]] = {}
        for pair in dict.fromkeys(self.pairs):
            by_input.setdefault(pair.input, []).append(pair)
        groups = list(by_input.values())
        shuffled = [groups[i] for i in np.random.RandomState(42).permutation(len(groups))]
        held_out = math.ceil(0.3 * len(groups))
        return Split(
            train=[pair for group in shuffled[held_out:] for pair in group],
            test=[pair for group in shuffled[:held_out] for pair in group],
        )
