"""One row's two values as a pair, whichever format they came from."""

import json
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path

from fvbench.tasks.task import Pair
from fvbench.tasks.text import REPEATED, at_row

_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_pair(path: Path, row: int, input_text: str, output_text: str) -> Pair:
    """The pair without the spaces around its values, neither of which may be empty."""
    pair = Pair(input_text.strip(), output_text.strip())
    if not pair.input:
        raise at_row(path, row, f"the input of the answer {reprlib.repr(pair.output)} is empty")
    if not pair.output:
        raise at_row(path, row, f"the answer (output) to {reprlib.repr(pair.input)} is empty")
    return pair


def pair_from_object(path: Path, row: int, value: object) -> Pair:
    """The pair in a JSON object. Its other keys are ignored."""
    if not isinstance(value, dict):
        raise at_row(path, row, 'not an object like {"input": "hot", "output": "cold"}')
    for key in Pair._fields:
        if key not in value:
            raise at_row(path, row, f"no {key!r} key; found {listed(value)}")
    return checked_pair(path, row, *(_as_text(path, row, key, value[key]) for key in Pair._fields))


def listed(names: Iterable[str]) -> str:
    """The first few names, short enough for a one-line message."""
    return reprlib.repr(list(names))[1:-1] or "none"


def _as_text(path: Path, row: int, key: str, value: object) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None:
        raise at_row(path, row, f'the {key} is empty (null); for the word, write "null" in quotes')
    if value is REPEATED:
        raise at_row(path, row, f"the key {key!r} is given twice")
    if not isinstance(value, str):
        raise at_row(path, row, f"the {key} is a list or an object; it must be one text or number")
    if _SURROGATE.search(value):
        raise at_row(path, row, f"the {key} holds half of a character (a lone \\u surrogate)")
    return value
