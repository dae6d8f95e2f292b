"""Pairs from CSV and TSV, as spreadsheets and people save them."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fvbench.errors import FvbenchError
from fvbench.tasks.fields import OWN, Fields, choose_fields, no_fields
from fvbench.tasks.pairs import checked_pair
from fvbench.tasks.task import Pair
from fvbench.tasks.text import at_row, label

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 100


class _Header(NamedTuple):
    row: int
    delimiter: str
    columns: list[str]
    fields: Fields


def read_table(text: str, path: Path, named: Fields | None) -> list[Pair]:
    """The pairs under the first line that names both columns. That line shows the delimiter."""
    header = _find_header(list(islice(io.StringIO(text), _HEADER_WITHIN_ROWS)), path, named)
    places = [_place_of(column, header, path) for column in header.fields]
    rows = dict(_filled_rows(islice(io.StringIO(text), header.row, None), header, path))
    widths = Counter(map(len, rows.values()))
    usual_width = max(widths, key=lambda width: (widths[width], -width), default=0)
    pairs = []
    for row, cells in rows.items():
        _check_width(cells, usual_width, header, path, row)
        values = [cells[place] if place < len(cells) else "" for place in places]
        if any(map(str.strip, values)) and not _repeats(header, cells):
            pairs.append(checked_pair(path, row, *values))
    return pairs


def _find_header(lines: list[str], path: Path, named: Fields | None) -> _Header:
    candidates = [
        _Header(row, delimiter, _labels(line, delimiter), named or OWN)
        for row, line in enumerate(lines, 1)
        for delimiter in _DELIMITERS
        if line.strip()
    ]
    if not candidates:
        raise FvbenchError(f"{path}: no header naming the columns 'input' and 'output'")
    # Other names count only at the top: further down, "question,answer" is a pair of antonyms.
    top = next((one for one in candidates if sum(map(bool, one.columns)) > 1), candidates[0])
    if fields := choose_fields(top.columns, named):
        return top._replace(fields=fields)
    for candidate in candidates:
        if set(candidate.fields) <= set(candidate.columns):
            return candidate
    raise at_row(path, top.row, no_fields(path, "columns", top.columns, named))


def _labels(line: str, delimiter: str) -> list[str]:
    within_limit = line[: csv.field_size_limit()]
    cells = next(csv.reader([within_limit], delimiter=delimiter, skipinitialspace=True))
    return [label(cell) for cell in cells]


def _place_of(column: str, header: _Header, path: Path) -> int:
    if header.columns.count(column) > 1:
        raise at_row(path, header.row, f"duplicate column {column!r}; keep one")
    return header.columns.index(column)


def _filled_rows(
    lines: Iterable[str], header: _Header, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, under the number of the line it starts on."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    row = header.row + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield row, cells
            row = header.row + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a quote is left open or misplaced, or a cell is too long ({error}); "
            'a cell that holds a quote goes in quotes, with its own doubled: """Hi"", she said"'
        )
        raise at_row(path, row, cause.replace("\t", "\\t")) from error


def _repeats(header: _Header, cells: list[str]) -> bool:
    """Joined files repeat their header. With no third column, input/output may be a true pair."""
    return any(header.columns[2:]) and list(map(label, cells)) == header.columns


def _check_width(cells: list[str], usual_width: int, header: _Header, path: Path, row: int) -> None:
    """Refuse a row that an unquoted delimiter has shifted; allow mere trailing delimiters."""
    width = len(header.columns)
    if len(cells) <= width:
        return
    # An empty surplus cell can also be an empty extra column that was pushed to the right.
    may_be_pushed = header.columns[-1] not in header.fields and len(cells) != usual_width
    if may_be_pushed or any(map(str.strip, cells[width:])):
        cause = f"{len(cells)} cells where the header has {width}"
        raise at_row(
            path, row, f"{cause}; put quotes around a cell that holds {header.delimiter!r}"
        )
