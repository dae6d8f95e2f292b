"""`fvbench run`: pytest on the bundled study, from any folder."""

import os
import sys
from pathlib import Path
from typing import Any

from fvbench.files import BUNDLED


class _ShortIds:
    """pytest would start each id with the way from the user's folder to the installed package."""

    def pytest_sessionstart(self, session: Any) -> None:
        config = session.config
        config.cwd_relative_nodeid = lambda nodeid: nodeid
        if reporter := config.pluginmanager.get_plugin("terminalreporter"):
            reporter.startpath = config.rootpath


def forward(arguments: list[str]) -> int:
    import pytest

    bench = BUNDLED / "bench"
    # For the user's plug-ins (-p); last, so that a folder such as datasets/ shadows no package.
    sys.path.append(str(Path.cwd()))
    # The pytest settings of whatever project surrounds the user or the package do not apply.
    alone = ["-c", os.devnull, f"--rootdir={bench}", f"--confcutdir={bench}"]
    # No .pytest_cache in the package, and no warning that this command imported fvbench first.
    quiet = ["-p", "no:cacheprovider", "-W", "ignore:Module already imported"]
    return pytest.main([str(bench), *alone, *quiet, *arguments], [_ShortIds()])
