"""A task from its file: JSON, JSON Lines, CSV or TSV."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fvbench.errors import FvbenchError
from fvbench.tasks.instructions import instruction_files, read_instructions
from fvbench.tasks.pairs import listed, pair_from_object
from fvbench.tasks.tables import read_table
from fvbench.tasks.task import Pair, Task
from fvbench.tasks.text import parse_json, read_text

TASK_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OBJECT_A_LINE = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")

Details = Mapping[str, object]
"""What a JSON task says about itself, beside its pairs."""


def read_task(path: Path) -> Task:
    """The task in a file, named after it, with the instructions that lie beside it."""
    pairs, details = _read_pairs(path)
    if not pairs:
        raise FvbenchError(f"{path}: holds no pairs")
    return Task(
        name=path.stem,
        pairs=tuple(pairs),
        origin=_detail(details, "origin", path) or f"file {path.name}",
        chance=_stated_chance(details, path) if "chance" in details else chance_level(pairs),
        instructions=read_instructions(_instruction_files(details, path)),
        file=str(path),
    )


def chance_level(pairs: Sequence[Pair]) -> float:
    """1/k where the answer is one of k listed words, else the share of the commonest answer."""
    choices = [count for count in map(_choices_offered, pairs) if count > 1]
    if len(choices) >= 0.9 * len(pairs):  # A few stray rows do not change what the task is.
        return statistics.mean(1 / count for count in choices)
    return max(Counter(pair.output for pair in pairs).values()) / len(pairs)


def _choices_offered(pair: Pair) -> int:
    words = [word.strip() for word in pair.input.split(",")]
    return len(words) if pair.output in words else 0


def _read_pairs(path: Path) -> tuple[list[Pair], Details]:
    suffix = path.suffix.lower()
    if suffix in _SPREADSHEET_SUFFIXES:
        raise FvbenchError(f'{path}: spreadsheets are not read; save the sheet as "CSV UTF-8"')
    if suffix not in TASK_SUFFIXES:
        raise FvbenchError(f"{path}: a task file's name ends in one of {', '.join(TASK_SUFFIXES)}")
    text = read_text(path)
    if not text.strip():
        raise FvbenchError(f"{path}: the file is empty")
    if suffix in (".csv", ".tsv"):
        return read_table(text, path), {}
    # Either layout is met under either suffix: `datasets` saves JSON Lines as .json.
    if _OBJECT_A_LINE.match(text) or (suffix != ".json" and not text.lstrip().startswith("[")):
        return _read_json_lines(text, path), {}
    return _read_json(text, path)


def _read_json(text: str, path: Path) -> tuple[list[Pair], Details]:
    document = parse_json(text, path)
    details = document if isinstance(document, dict) else {"pairs": document}
    objects = details.get("pairs")
    if not isinstance(objects, list):
        found = f"; found the keys {listed(document)}" if isinstance(document, dict) else ""
        expected = "an array of input/output objects, alone or under the key 'pairs'"
        raise FvbenchError(f"{path}: expected {expected}{found}")
    return [pair_from_object(path, row, value) for row, value in enumerate(objects, 1)], details


def _read_json_lines(text: str, path: Path) -> list[Pair]:
    # Not splitlines(): it also breaks at characters that JSON allows inside a string.
    return [
        pair_from_object(path, row, parse_json(line, path, row))
        for row, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]


def _detail(details: Details, key: str, path: Path) -> str:
    value = details.get(key, "")
    if not isinstance(value, str):
        raise FvbenchError(f"{path}: {key!r} must be one text or number")
    return value.strip()


def _stated_chance(details: Details, path: Path) -> float:
    written = _detail(details, "chance", path)
    try:
        chance = float(written)
    except ValueError:
        chance = math.nan
    if not 0 <= chance < 1:
        raise FvbenchError(f"{path}: 'chance' must be at least 0 and below 1, not {written!r}")
    return chance


def _instruction_files(details: Details, path: Path) -> list[Path]:
    """The task's own files, or else those of the sibling that it names."""
    own = instruction_files(path.parent, path.stem)
    if own or "instructions" not in details:
        return own
    sibling = details["instructions"]
    shared = instruction_files(path.parent, sibling) if isinstance(sibling, str) else []
    if not shared:
        raise FvbenchError(
            f"{path}: 'instructions' must be the NAME of a file NAME.instructions.json beside it; "
            f"the task's own go in {path.stem}.instructions.txt, one a line"
        )
    return shared
