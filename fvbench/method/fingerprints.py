"""Fingerprints of users' presentations, so that nothing goes stale when one changes."""

import contextlib
import inspect
import random
from collections.abc import Iterator
from typing import cast

from fvbench.hashing import digest
from fvbench.method.presentations import PRESENTATIONS, Presentation, Trial
from fvbench.prompts import Tokenizer
from fvbench.tasks.task import Task


class _AnyTokenizer:
    def chat(self, message: str) -> str:
        return f"<chat>{message}</chat>"


def is_builtin(presentation: Presentation) -> bool:
    return presentation in PRESENTATIONS


def fingerprint(presentation: Presentation, task: Task, tokenizer: Tokenizer | None = None) -> str:
    """Of the presentation's code, and of what it writes for this task's pairs and instructions.

    Without a tokenizer it serves all models, and leaves out texts that cannot be had without one.
    """
    if is_builtin(presentation):
        return presentation.name
    texts, given = [], tokenizer or cast(Tokenizer, _AnyTokenizer())
    with contextlib.nullcontext() if tokenizer else contextlib.suppress(Exception):
        texts = [digest(presentation.render(t, given)) for t in _trials(presentation, task)]
    shows = presentation.name, presentation.instructed, presentation.demonstrated
    return digest(
        shows, presentation.markup, repr(vars(presentation)), [*_code(presentation)], texts
    )


def _trials(presentation: Presentation, task: Task) -> Iterator[Trial]:
    """Every pair as a query and as a demonstration, and every instruction."""
    texts = [text for each in task.instructions.values() for text in each] * presentation.instructed
    pairs = task.pairs
    for index in range(max(len(pairs), len(texts))):
        query, *others = (pairs[(index + step) % len(pairs)] for step in range(3))
        instruction = texts[index % len(texts)] if texts else ""
        trial = Trial(query, instruction, tuple(others) * presentation.demonstrated)
        yield trial
        yield presentation.uninformative(trial, random.Random(index))


def _code(presentation: Presentation) -> Iterator[str]:
    for kind in type(presentation).__mro__:
        module = inspect.getmodule(kind)
        if module and module.__name__ != Presentation.__module__:
            with contextlib.suppress(OSError, TypeError):  # a notebook has no source file
                yield inspect.getsource(module)
