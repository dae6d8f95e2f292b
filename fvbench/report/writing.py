"""Writes a run's reports folder."""

import os
from pathlib import Path

from fvbench.errors import FvbenchError
from fvbench.files import write_atomically
from fvbench.report.exports import benchmark_json, results_csv
from fvbench.report.leaderboard import leaderboard_latex, leaderboard_markdown
from fvbench.report.scores import Index
from fvbench.report.visuals import write_visuals
from fvbench.results.records import Results

STEP_SUMMARY_LIMIT = 1024 * 1024
_CUT = b"\nCut to fit a step summary; leaderboard.md has the rest.\n"


def write_reports(results: Results, folder: Path) -> None:
    """Write every report. The raw results go first, since all else can be rebuilt from them."""
    results.save(folder / "results.json")
    index = Index(results)
    write_atomically(folder / "results.csv", results_csv(results))
    write_atomically(folder / "leaderboard.md", leaderboard_markdown(index))
    write_atomically(folder / "leaderboard.tex", leaderboard_latex(index))
    write_atomically(folder / "benchmark.json", benchmark_json(index))
    write_visuals(index, folder)


def append_step_summary(results: Results) -> None:
    """Add the leaderboard to the summary of a GitHub Actions step, if this is one."""
    name = os.environ.get("GITHUB_STEP_SUMMARY")
    if not name:
        return
    text = f"\n{leaderboard_markdown(Index(results))}".encode()
    try:
        with Path(name).open("ab") as file:
            # GitHub drops the whole summary when it is over the limit, earlier content included.
            room = STEP_SUMMARY_LIMIT - file.tell()
            if len(text) <= room:
                file.write(text)
            elif len(_CUT) < room:
                file.write(text[: text.rindex(b"\n", 0, room - len(_CUT)) + 1] + _CUT)
    except OSError as error:
        raise FvbenchError(f"cannot write the step summary {name}: {error.strerror}") from error
