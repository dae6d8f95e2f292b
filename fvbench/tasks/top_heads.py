"""The authors' lists of top heads, which can stand in for localization."""

from pathlib import Path

from fvbench.errors import FvbenchError
from fvbench.tasks.text import parse_json, read_text


def read_top_heads(path: Path) -> list[tuple[int, int]]:
    """Distinct (layer, head) pairs in the file's order, which is strongest first."""
    document = parse_json(read_text(path), path)
    entries = document.get("top_heads") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not entries:
        raise FvbenchError(f'{path}: expected {{"top_heads": [[layer, head], ...]}}')
    heads: dict[tuple[int, int], None] = {}
    for number, entry in enumerate(entries, 1):
        where = f"{path}, entry {number} of 'top_heads'"
        if not (isinstance(entry, list) and len(entry) == 2 and all(map(_is_index, entry))):
            raise FvbenchError(f"{where}: expected [layer, head], two whole numbers from 0")
        head = (int(entry[0]), int(entry[1]))
        if head in heads:
            raise FvbenchError(f"{where}: {list(head)} is listed twice")
        heads[head] = None
    return list(heads)


def _is_index(written: object) -> bool:
    return isinstance(written, str) and written.isdecimal() and len(written) < 10
