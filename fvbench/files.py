"""Where bundled data lives, and writing that never leaves half a file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fvbench.errors import FvbenchError

_PACKAGE = Path(__file__).parent
# A wheel carries bench/ and tasks/ inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_NAME_BYTES = 100


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path`, or the file that it links to, whole or not at all."""
    path = Path(os.path.realpath(path))
    partial = _hidden_beside(path, f"{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FvbenchError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """For reading a file and then replacing it, while other runs may do the same."""
    from filelock import FileLock

    lock = FileLock(_hidden_beside(Path(os.path.realpath(path)), "lock"))
    try:
        lock.acquire()
    except OSError as error:
        raise FvbenchError(f"cannot write {path}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def shortened(name: str) -> str:
    """At most so long that a digest and a suffix still fit in a file's name."""
    return name.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")


def _hidden_beside(path: Path, suffix: str) -> Path:
    return path.parent / f".{shortened(path.name)}.{suffix}"
