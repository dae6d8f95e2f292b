"""The text of a user's file, and JSON in which every value stays as it was written."""

import json
from pathlib import Path

from fvbench.errors import FvbenchError

MAX_FILE_BYTES = 64 * 2**20

REPEATED = object()
"""Stands for the value of a key that one JSON object gives twice."""


def read_text(path: Path) -> str:
    """UTF-8 text without its byte-order mark, every line ending in a plain newline."""
    try:
        with path.open("rb") as file:
            # Bounded, since a pipe has no size to ask for.
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(content) > MAX_FILE_BYTES:
        raise FvbenchError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = _with_plain_newlines(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        before = _with_plain_newlines(error.object[: error.start].decode())
        raise not_utf8(path, before.count("\n") + 1) from error
    if "\0" in text:  # UTF-16 without a byte-order mark decodes, with a NUL beside each letter.
        raise not_utf8(path, text.count("\n", 0, text.index("\0")) + 1)
    return text


def parse_json(text: str, path: Path, first_row: int = 1) -> object:
    """Numbers come as the text they were written in, keys as `label` gives them."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        raise at_row(path, first_row + error.lineno - 1, cause) from error
    except RecursionError as error:
        raise at_row(path, first_row, "the JSON is nested too deeply") from error


def label(text: str) -> str:
    """A column's or key's name, whatever its case and the spaces around it."""
    return text.strip().casefold()


def at_row(path: Path, row: int, cause: str) -> FvbenchError:
    return FvbenchError(f"{path}, row {row}: {cause}")


def not_utf8(path: Path, row: int) -> FvbenchError:
    return at_row(path, row, "not UTF-8 text; save the file with the encoding UTF-8")


def unreadable(path: Path, error: OSError) -> FvbenchError:
    return FvbenchError(f"cannot read {path}: {error.strerror}")


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _labelled(members: list[tuple[str, object]]) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in members:
        name = label(key)
        values[name] = REPEATED if name in values else value
    return values


_DECODER = json.JSONDecoder(
    object_pairs_hook=_labelled, parse_int=str, parse_float=str, parse_constant=str
)
