"""Where bundled data lives, and writing that never leaves half a file."""

import os
import uuid
from pathlib import Path

from fvbench.errors import FvbenchError

_PACKAGE = Path(__file__).parent
# A wheel carries bench/ and tasks/ inside the package; a checkout has them beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` whole or not at all."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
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
