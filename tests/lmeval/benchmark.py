"""The benchmark's own outcomes and vectors, to hold the API and lm-eval against."""

import functools
import subprocess
import sys

from fvbench.cli import main
from fvbench.results.records import Results


@functools.cache
def benchmark(folder, *options):
    """The results of a real run, and its exported vector files by name."""
    reports, vectors = folder / "reports", folder / "vectors"
    folders = ["--fv-cache", folder / "cache", "--fv-reports", reports]
    command = [sys.executable, "-m", "fvbench", "run", *folders, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert main(["export", str(reports), "--out", str(vectors)]) == 0
    return Results.load(reports), {file.stem: file for file in vectors.glob("*/*")}


def toy_benchmark(toy, tmp_path_factory):
    """One run for all test modules."""
    options = ["--fv-suite", toy.suite, "--fv-model", toy.base]
    options += ["--fv-set", 'variants=["demo", "instruction"]', "--fv-set", 'layer_rules=["third"]']
    return benchmark(tmp_path_factory.getbasetemp() / "toy-benchmark", *options)
