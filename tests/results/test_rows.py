import subprocess
import sys

import pytest

from fvbench.results.intervals import paired_delta
from fvbench.results.rows import COLUMNS, figures
from tests.results.builders import case, row


def test_every_column_in_order():
    measured = row(
        "110110",
        unsteered="100000",
        prompted="111000",
        whole_steered="110000",
        whole_unsteered="000000",
        length="short",
        source="b",
        scale=2,
        norm_ratio=0.00123456,
    )
    _, low, high = paired_delta("110110", "100000")
    _, whole_low, whole_high = paired_delta("110000", "000000")
    found = figures(case(), measured)
    assert tuple(found) == COLUMNS
    assert list(found.values()) == [
        *("a", "t", "demo", "zero-shot", "third", 11),
        *(6, 0.6667, 0.1667, 0.5, round(low, 4), round(high, 4)),
        *("short", "b", 20, 2.0, 3, 0.6667, 0.3333, 0.0, 0.0012),
        *(0.3333, round(whole_low, 4), round(whole_high, 4), 1, ""),
    ]


@pytest.mark.parametrize(("layers", "shown"), [([11, 11], 11), ([11, 15], "11+15"), ([], "own")])
def test_layer(layers, shown):
    assert figures(case(), row("1", layers=layers))["layer"] == shown


@pytest.mark.parametrize(("prompted", "count"), [(None, None), ("00", 0)])
def test_what_was_not_measured_is_not_zero(prompted, count):
    found = figures(case(), row("10", prompted=prompted, whole_steered=None))
    assert found["prompted_n"] == count
    assert found["prompted_accuracy"] is found["whole_accuracy"] is found["whole_delta"] is None


def test_results_import_nothing_heavy():
    modules = ", ".join(f"fvbench.results.{name}" for name in ("rows", "gate", "findings", "merge"))
    code = f"import sys, {modules}; print(*sorted({{'torch', 'scipy'}} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
