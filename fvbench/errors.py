"""Errors whose message is all that a user needs to read."""

import difflib
import importlib.util
from collections.abc import Iterable

_LONGEST_CAUSE = 1000


class FvbenchError(Exception):
    """Bad input or a failed resource. Shown as one line, without a traceback."""


class LeftOut(FvbenchError):
    """The model cannot do something. The message gives the numbers; the case is skipped."""


class Fatal(FvbenchError):
    """Ends the whole run, not just some cases, because going on would only waste work."""


def one_line(error: object) -> str:
    """A library's whole message. Its cause often stands below the first line."""
    return " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__


def unknown(kind: str, name: str, valid: Iterable[str]) -> FvbenchError:
    """The error for a name that is not among the valid ones, with the nearest that is."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0)
    hint = f"; the nearest valid name is {nearest[0]!r}" if nearest else ""
    return FvbenchError(f"unknown {kind} {name!r}{hint}")


def require_extra(module: str, extra: str) -> None:
    """Refuse, with the install command, unless an optional dependency is there."""
    if importlib.util.find_spec(module) is None:
        raise FvbenchError(
            f'{module} is not installed; in a clone of fvbench, run: pip install ".[{extra}]"'
        )
