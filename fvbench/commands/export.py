"""`fvbench export RUN --out DIR`."""

import argparse
from pathlib import Path
from urllib.parse import quote

from fvbench.errors import FvbenchError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a reports folder or a results.json")
    add("--out", type=Path, default=Path("vectors"), metavar="DIR", help="default: vectors")


def run(args: argparse.Namespace) -> None:
    from fvbench.function_vector import FunctionVector
    from fvbench.results.records import Results

    results = Results.load(args.run)
    found = [(m, e) for m in results.models.values() for e in m.extractions if e.vector]
    if not found:
        raise FvbenchError(f"{args.run} holds no vectors: it has no `demo` or `instruction` case")
    for model, source in found:
        name = ".".join(filter(None, [source.task, source.presentation, source.length]))
        path = args.out / _file_name(model.name) / f"{_file_name(name)}.safetensors"
        FunctionVector.of_run(results, model, source).save(path)
        print(path)


def _file_name(name: str) -> str:
    """One path component, whatever the name holds."""
    escaped = quote(name.strip("/").replace("/", "--"), safe="@ ")
    return f"%2E{escaped[1:]}" if escaped.startswith(".") else escaped
