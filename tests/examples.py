"""The code blocks of a documentation page, and running them as a reader would."""

import contextlib
import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent


class Block(NamedTuple):
    language: str
    code: str


def code_blocks(page):
    """The fenced blocks of a page, given by its path from the repository's root."""
    tokens = MarkdownIt().parse((ROOT / page).read_text(encoding="utf-8"))
    return [Block(token.info.strip(), token.content) for token in tokens if token.type == "fence"]


def run_shell(code, folder):
    """Returns what the commands print; fails at the first that fails."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "text": True}
    done = subprocess.run(["bash", "-ec", code], capture_output=True, **options)
    assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_page(page, folder):
    """Run the `python` and `sh` blocks in order. A `text` block is part of the last output."""
    names, printed = {"__name__": "__main__"}, ""
    for language, code in code_blocks(page):
        if language == "python":
            with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(code, page, "exec"), names)
            printed = output.getvalue()
        elif language == "sh":
            printed = run_shell(code, folder)
        else:
            assert language == "text", f"{page}: cannot check a {language!r} block"
            assert code.strip() in printed, f"{page} shows\n{code}\nbut the output is\n{printed}"
