"""Digests of plain data, and random draws derived from them."""

import hashlib
import json
import random


def digest(*parts: object) -> str:
    """A stable fingerprint of JSON-like data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def seeded(seed: int, *purpose: object) -> random.Random:
    """A generator that depends on the seed and on what it is for, never on earlier draws."""
    return random.Random(digest(seed, *purpose))
