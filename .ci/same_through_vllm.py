"""Given the reports of a run through the HF filter and one through vLLM, fail if they differ."""

import difflib
import sys
from pathlib import Path

from fvbench.results.records import Results


def selected_instructions(reports: Path, filter_name: str) -> list[str]:
    models = Results.load(reports).models.values()
    if {model.filter for model in models} != {filter_name}:
        sys.exit(f"{reports} did not go through the {filter_name} filter")
    return [
        f"{model.name}, {found.task}, {found.presentation} {found.length}: {instruction.text!r}"
        for model in models
        for found in model.extractions
        for instruction in found.instructions
    ]


def require_same(what: str, hf: list[str], vllm: list[str]) -> None:
    if not hf:
        sys.exit(f"there are no {what} to compare")
    if hf != vllm:
        sys.exit("\n".join(difflib.unified_diff(hf, vllm, "hf", "vllm", n=0, lineterm="")))
    print(f"the same {len(hf)} {what} through either filter")


def lines(reports: Path) -> list[str]:
    """Line ends are kept, so equal lines are equal bytes."""
    return (reports / "results.csv").read_bytes().decode().splitlines(keepends=True)


hf, vllm = map(Path, sys.argv[1:])
require_same("instructions", selected_instructions(hf, "hf"), selected_instructions(vllm, "vllm"))
require_same("lines of results.csv", lines(hf), lines(vllm))
