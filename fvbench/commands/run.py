"""`fvbench run`: pytest on the bundled study, from any folder."""

import os

from fvbench.files import BUNDLED


def forward(arguments: list[str]) -> int:
    import pytest

    bench = BUNDLED / "bench"
    # The pytest settings of whatever project surrounds the user or the package do not apply.
    alone = ["-c", os.devnull, f"--rootdir={bench}", f"--confcutdir={bench}"]
    return pytest.main([str(bench), *alone, "-p", "no:cacheprovider", *arguments])
