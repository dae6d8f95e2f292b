"""The baseline file: which items each case got right, and under which protocol."""

import json
from pathlib import Path
from typing import Literal, NamedTuple, Self

from filelock import FileLock
from pydantic import model_validator

from fvbench.errors import FvbenchError
from fvbench.files import write_atomically
from fvbench.hashing import digest
from fvbench.results.loading import load_record
from fvbench.results.records import Bits, Case, Record, Results


class Series(NamedTuple):
    """Names one string of outcomes within a case."""

    setting: str
    layer_rule: str
    length: str
    source: str
    whole_answer: bool

    def __str__(self) -> str:
        source = self.source and f"from {self.source}"
        metric = "whole answer" if self.whole_answer else ""
        return " ".join(filter(None, (self.setting, self.layer_rule, self.length, source, metric)))


def outcomes(case: Case) -> dict[Series, str]:
    """All that the gate looks at in a case."""
    return {
        Series(*row.key, whole_answer): bits
        for row in case.measurements
        for whole_answer, bits in ((False, row.steered), (True, row.whole_steered))
        if bits is not None
    }


class Entry(Record):
    model: str
    task: str
    variant: str
    control: bool = False
    protocol: str
    """A key of Baseline.protocols."""
    outcomes: list[tuple[Series, Bits]]
    """Empty for a case that was left out."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.task, self.variant


class Baseline(Record):
    format: Literal[1] = 1
    profile: str
    """The profile of the latest update."""
    protocols: dict[str, dict[str, str]]
    """By digest, because many cases have the same."""
    cases: list[Entry]

    @model_validator(mode="after")
    def _check_protocols(self) -> Self:
        if missing := {entry.protocol for entry in self.cases} - self.protocols.keys():
            raise ValueError(f"protocol {min(missing)} is used but not listed")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        return load_record(cls, path, "a baseline of format 1")

    def task_names(self) -> set[str]:
        return {entry.task for entry in self.cases}

    def updated(self, results: Results) -> "Baseline":
        """With the entries of these results' cases replaced. An errored case changes nothing."""
        protocols, entries = dict(self.protocols), {entry.key: entry for entry in self.cases}
        for case in results.cases:
            if not case.error:
                entry = _entry(case)
                entries[entry.key], protocols[entry.protocol] = entry, case.protocol
        used = sorted({entry.protocol for entry in entries.values()})
        return Baseline(
            profile=results.profile,
            protocols={name: protocols[name] for name in used},
            cases=[entries[key] for key in sorted(entries)],
        )

    def save(self, path: Path) -> None:
        """One line per protocol and per case, so that a diff shows which cases moved."""
        protocols = ",\n".join(
            f"{json.dumps(name)}:{json.dumps(protocol, sort_keys=True)}"
            for name, protocol in self.protocols.items()
        )
        cases = ",\n".join(entry.model_dump_json(exclude_defaults=True) for entry in self.cases)
        write_atomically(
            path,
            f'{{"format":{self.format},"profile":{json.dumps(self.profile)},\n'
            f'"protocols":{{\n{protocols}\n}},\n"cases":[\n{cases}\n]}}\n',
        )


def _entry(case: Case) -> Entry:
    return Entry(
        model=case.model,
        task=case.task,
        variant=case.variant,
        control=case.control,
        protocol=digest(case.protocol)[:12],
        outcomes=sorted(outcomes(case).items()),
    )


def update_baseline(path: Path, results: Results) -> None:
    """Record these results' cases and keep all others. A file that is no baseline is refused."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / f".{path.name}.lock"):
            empty = Baseline(profile=results.profile, protocols={}, cases=[])
            (Baseline.load(path) if path.exists() else empty).updated(results).save(path)
    except OSError as error:
        raise FvbenchError(f"cannot write {path}: {error.strerror}") from error
