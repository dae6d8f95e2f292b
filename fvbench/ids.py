"""Sequences of token ids."""

from collections.abc import Sequence

Ids = Sequence[int]


def shared_length(first: Ids, second: Ids) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
