"""A pytest benchmark for function vectors.

The public names load on first use, because every pytest run imports this package as a plug-in.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fvbench.api import Model, load
    from fvbench.engine.engine import Engine
    from fvbench.errors import FvbenchError
    from fvbench.function_vector import FunctionVector
    from fvbench.method.presentations import Presentation
    from fvbench.method.variants import Part, Variant

__all__ = [
    "Engine",
    "FunctionVector",
    "FvbenchError",
    "Model",
    "Part",
    "Presentation",
    "Variant",
    "load",
]

_HOMES = {
    "Engine": "engine.engine",
    "FunctionVector": "function_vector",
    "FvbenchError": "errors",
    "Model": "api",
    "Part": "method.variants",
    "Presentation": "method.presentations",
    "Variant": "method.variants",
    "load": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fvbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fvbench.{_HOMES[name]}"), name)
