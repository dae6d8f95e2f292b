"""Digests of plain data, and random draws derived from them."""

import ast
import hashlib
import json
import random


def digest(*parts: object) -> str:
    """A stable fingerprint of JSON-like data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def seeded(seed: int, *purpose: object) -> random.Random:
    """A generator that depends on the seed and on what it is for, never on earlier draws."""
    return random.Random(digest(seed, *purpose))


def statements(source: str) -> str:
    """Code without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
    return ast.dump(tree)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
