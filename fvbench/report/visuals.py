"""Keeps report.html and figures/ in step with the results, redrawing them only after a change."""

import hashlib
from pathlib import Path

from fvbench.errors import FvbenchError
from fvbench.files import write_atomically
from fvbench.report.scores import Index
from fvbench.results.records import Results

_PACKAGE = Path(__file__).parents[1]
_LEDGER = ".fvbench-figures"
"""In figures/: the digest of the results drawn, then the files that fvbench wrote, one a line."""


def write_visuals(index: Index, folder: Path) -> None:
    stamp, figures = _digest(index.results), folder / "figures"
    ledger, report = figures / _LEDGER, folder / "report.html"
    try:
        drawn, *written = _read(ledger).decode(errors="replace").splitlines() or [""]
        complete = all((figures / name).is_file() for name in written)
        if not (drawn == stamp and complete and stamp.encode() in _read(report)):
            _redraw(index, folder, stamp, set(written))
    except OSError as error:
        raise FvbenchError(f"cannot update {error.filename}: {error.strerror}") from error


def _redraw(index: Index, folder: Path, stamp: str, earlier: set[str]) -> None:
    # matplotlib alone takes longer to import than a repeat run may take to report.
    from fvbench.report.figures.gallery import pictures
    from fvbench.report.page import page

    drawn, figures = pictures(index), folder / "figures"
    files = {name: content for picture in drawn for name, content in picture.files.items()}
    # Without a digest until all is written: an interrupted run is neither trusted nor forgotten.
    write_atomically(figures / _LEDGER, "\n".join(["unfinished", *sorted({*earlier, *files})]))
    for name, content in files.items():
        write_atomically(figures / name, content)
    for path in figures.iterdir():
        if path.name in earlier and path.name not in files:
            path.unlink(missing_ok=True)
    write_atomically(folder / "report.html", page(index, drawn, stamp))
    write_atomically(figures / _LEDGER, "\n".join([stamp, *files]))


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _digest(results: Results) -> str:
    """Of the results, whatever their date and the order of cases, and of the reporting code."""
    cases = sorted(results.cases, key=lambda case: (case.model, case.task, case.variant))
    timeless = results.model_copy(update={"created": "", "cases": cases})
    digest = hashlib.sha256(timeless.model_dump_json().encode())
    for pattern in ("report/**/*.py", "report/templates/*", "results/*.py"):
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
