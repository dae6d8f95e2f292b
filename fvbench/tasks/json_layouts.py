"""Pairs from JSON and JSON Lines, in the layouts that tasks are published in."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from fvbench.errors import FvbenchError
from fvbench.tasks.fields import Fields, choose_fields, listed
from fvbench.tasks.pairs import pairs_of_rows
from fvbench.tasks.task import Pair
from fvbench.tasks.text import json_members, parse_json

_OBJECT_A_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")

Details = Mapping[str, object]
"""What a task in fvbench's own layout says about itself, beside its pairs."""


def read_json(text: str, path: Path, named: Fields | None) -> tuple[list[Pair], Details]:
    # Either layout is met under either suffix: `datasets` saves JSON Lines as .json.
    is_lines = path.suffix.lower() != ".json" and not text.lstrip().startswith("[")
    if is_lines or _OBJECT_A_LINE.match(text):
        # Not splitlines(): it also breaks at characters that JSON allows inside a string.
        lines = enumerate(text.split("\n"), 1)
        rows = ((row, parse_json(line, path, row)) for row, line in lines if line.strip())
        return pairs_of_rows(path, rows, named), {}
    document = parse_json(text, path)
    details = document if isinstance(document, dict) and _is_own(document) else {}
    objects = details["pairs"] if details else _rows(document, text, path, named)
    return pairs_of_rows(path, enumerate(objects, 1), named), details


def _is_own(document: Mapping[str, object]) -> bool:
    pairs = document.get("pairs")
    return isinstance(pairs, list) and not any(isinstance(row, str) for row in pairs[:1])


def _rows(document: object, text: str, path: Path, named: Fields | None) -> Iterable[object]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise FvbenchError(f"{path}: expected an array of input/output objects")
    arrays = {key: value for key, value in document.items() if isinstance(value, list)}
    tables = [key for key, rows in arrays.items() if rows and isinstance(rows[0], dict | list)]
    if len(tables) == 1:
        return arrays[tables[0]]
    if tables:
        raise FvbenchError(f"{path}: has rows under each of {listed(tables)}; keep one array")
    lengths = set(map(len, arrays.values()))
    has_fields = choose_fields(document, named) is not None
    are_columns = len(arrays) == len(document) > 1 and len(lengths) == 1
    if are_columns and (has_fields or min(lengths) > len(arrays)):
        return (dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True))
    if named or (has_fields and len(document) == 2):
        return [document]
    if any(isinstance(value, dict) for value in document.values()):
        expected = "an array of input/output objects, alone or under one key"
        raise FvbenchError(f"{path}: expected {expected}; found the keys {listed(document)}")
    return json_members(text)
