"""Which two of a file's columns or keys hold the input and the answer."""

import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fvbench.errors import FvbenchError
from fvbench.tasks.text import label

_NAMED = re.compile(r"(.+)#(input|output)=(.*),\s*(?!\2)(input|output)=(.*)")


class Fields(NamedTuple):
    input: str
    output: str


OWN = Fields("input", "output")
_USUAL = [
    Fields(question, answer)
    for question, answers in {
        "input": ["target", "targets", "answer", "answers", "label", "outputs"],
        "inputs": ["outputs", "targets", "labels"],
        "question": ["answer", "answers"],
        "prompt": ["completion", "response", "answer", "target"],
        "subject": ["object"],
        "source": ["target"],
        "src": ["tgt"],
        "text": ["label"],
        "sentence": ["label"],
        "x": ["y"],
    }.items()
    for answer in answers
]
_BOOKKEEPING = {
    *("", "id", "idx", "index", "__index_level_0__"),
    *("comment", "comments", "note", "notes", "remark", "remarks"),
}


def split_off_fields(name_or_file: str) -> tuple[str, Fields | None]:
    """`capitals.csv#input=country,output=capital` as the file and the fields that it names."""
    named = _NAMED.fullmatch(name_or_file)
    if not named:
        return name_or_file, None
    fields = Fields(**{named[2]: label(named[3]), named[4]: label(named[5])})
    if fields.input == fields.output:
        raise FvbenchError(f"{name_or_file}: the input and the output must be two fields")
    return named[1], fields


def choose_fields(names: Iterable[str], named: Fields | None) -> Fields | None:
    """The named fields or fvbench's own; else the usual two of another tool, if they stand alone.

    Beside a third, such as the choices or the context, two usual names may not be the whole task.
    """
    present = set(names)
    if set(named or OWN) <= present:
        return named or OWN
    usual = (fields for fields in _USUAL if set(fields) == present - _BOOKKEEPING)
    return None if named else next(usual, None)


def no_fields(path: Path, kind: str, names: Iterable[str], named: Fields | None) -> str:
    """The cause for a refusal, with the way to name the fields. `kind` is "columns" or "keys"."""
    wanted, found = named or OWN, list(names)
    telling = [name for name in found if name not in _BOOKKEEPING and name.isprintable()]
    first, second = telling if len(telling) == 2 and max(map(len, telling)) < 40 else "AB"
    return (
        f"no {kind} named {wanted.input!r} and {wanted.output!r}; found {listed(found)}. "
        f"Name the two like this: '{path}#input={first},output={second}'"
    )


def listed(names: Iterable[str]) -> str:
    """The first few names, short enough for a one-line message."""
    return reprlib.repr(list(names))[1:-1] or "none"
