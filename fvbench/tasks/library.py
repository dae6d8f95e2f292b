"""Tasks by name: the bundled ones, and those in the user's folders, which win."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from fvbench.errors import FvbenchError, unknown
from fvbench.files import BUNDLED
from fvbench.tasks.instructions import (
    Instructions,
    instructed_task,
    json_beside,
    read_instructions,
)
from fvbench.tasks.reading import TASK_SUFFIXES, read_task
from fvbench.tasks.task import Pair, Task

_TASKS_FOR_OWN_POOL = 5
_SHARE_OF_SAME_TASK = 0.1

# The same tasks under the papers' names: their instructions are informative for one another.
_BUNDLED_COUNTERPART = {
    "conll2003_location": "extract_place",
    "conll2003_organization": "extract_organization",
    "conll2003_person": "extract_person",
}


@dataclass
class _Index:
    """Files by the name of their task. No file is opened to build it."""

    pairs: dict[str, list[Path]] = field(default_factory=dict)
    instructions: dict[str, list[Path]] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Iterable[Path]) -> "_Index":
        index = cls()
        for file in files:
            if name := instructed_task(file):
                index.instructions.setdefault(name, []).append(file)
            else:
                index.pairs.setdefault(file.stem, []).append(file)
        return index


class Library:
    """Every task that can be named, and the instructions that go with each."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        # Folders may overlap, as a parent and its child do; each file counts once.
        files = {file.resolve(): file for folder in folders for file in _files_under(folder)}
        self._given = _Index.of(files.values())
        self._bundled = _Index.of(sorted((BUNDLED / "tasks").glob("*.json")))

    def names(self) -> list[str]:
        return sorted(self._bundled.pairs | self._given.pairs)

    def folder_names(self) -> list[str]:
        """The tasks whose pairs come from the given folders."""
        return sorted(self._given.pairs)

    def load(self, name_or_file: str) -> Task:
        """Instructions are the first there are of: beside the user's file, given, bundled."""
        task = read_task(self._file(name_or_file))
        bundled_files = self._bundled.pairs.get(name_or_file, [])
        if task.instructions and Path(task.file) not in bundled_files:
            return task
        if task.name in self._given.instructions:
            given = read_instructions(self._given.instructions[task.name])
            return replace(task, instructions=given)
        if bundled_files and not task.instructions:
            return replace(task, instructions=read_task(bundled_files[0]).instructions)
        return task

    def instructions_path(self, name_or_file: str) -> Path:
        """Where instructions written for this task belong: beside its file."""
        return json_beside(self._file(name_or_file))

    def other_instructions(self, task: Task) -> list[str]:
        """Distinct instructions that tell a model nothing about this task, in a stable order."""
        alike = {_family(name) for name in [task.name, *self._bundled_with_same_pairs(task)]}
        # This also leaves out every sibling that shares the task's instruction file.
        own = set(chain(*task.instructions.values()))
        others = (
            text
            for name, instructions in self._pool.items()
            if _family(name) not in alike
            for text in chain(*instructions.values())
        )
        return [text for text in dict.fromkeys(others) if text not in own]

    def _bundled_with_same_pairs(self, task: Task) -> list[str]:
        """A user's file may hold a bundled task under any name."""
        if Path(task.file) in self._bundled.pairs.get(task.name, []):
            return []
        own = set(task.pairs)
        return [
            name
            for name, pairs in self._bundled_pairs.items()
            if len(own & pairs) >= _SHARE_OF_SAME_TASK * min(len(own), len(pairs))
        ]

    @cached_property
    def _bundled_pairs(self) -> dict[str, set[Pair]]:
        return {name: set(read_task(files[0]).pairs) for name, files in self._bundled.pairs.items()}

    @cached_property
    def _pool(self) -> dict[str, Instructions]:
        files = self._given.instructions
        if len(files) < _TASKS_FOR_OWN_POOL:
            files = self._bundled.instructions | files
        return {name: read_instructions(files[name]) for name in sorted(files)}

    def _file(self, name_or_file: str) -> Path:
        files = self._given.pairs.get(name_or_file) or self._bundled.pairs.get(name_or_file)
        if files and len(files) > 1:
            both = f"{files[0]} and {files[1]}"
            raise FvbenchError(f"two files hold a task named {name_or_file!r}: {both}")
        if files:
            return files[0]
        path = Path(name_or_file).expanduser()
        if path.is_dir():
            raise FvbenchError(f"{path} is a folder, not a task; give it to --fv-task-dir")
        if path.exists():
            return path
        if path.suffix or path.name != name_or_file:
            raise FvbenchError(f"no such task file: {name_or_file!r}")
        raise unknown("task", name_or_file, self.names())


def _family(name: str) -> str:
    """Equal for siblings: one task at two sizes, or under two names."""
    return re.sub(r"_[35]$", "", _BUNDLED_COUNTERPART.get(name, name))


def _files_under(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise FvbenchError(f"no such task folder: {folder}")
    files = [path for path in sorted(folder.rglob("*")) if _is_task_data(path, folder)]
    if not files:
        formats = ", ".join(TASK_SUFFIXES)
        raise FvbenchError(f"the task folder {folder} holds no tasks ({formats}) or instructions")
    return files


def _is_task_data(path: Path, folder: Path) -> bool:
    if any(part.startswith(".") for part in path.relative_to(folder).parts):
        return False
    # The authors keep their generators' inputs and their top heads near their tasks.
    is_generator_input = path.parent.name == "generate" and path.parent != folder
    if is_generator_input or path.name.endswith("_top_heads.json"):
        return False
    return path.is_file() and (path.suffix.lower() in TASK_SUFFIXES or bool(instructed_task(path)))
