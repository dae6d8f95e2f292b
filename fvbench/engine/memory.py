"""How large a batch may be."""

import torch

from fvbench.engine.anatomy import Anatomy
from fvbench.engine.packing import Budget

_CPU_MB = 1024
_MOST_ROWS = {"cpu": 1536, "cuda": 8000}
"""More rows make the matrix products no faster, and on a CPU they overflow its caches."""


def plan_budget(anatomy: Anatomy, memory_mb: int | None) -> Budget:
    """By default activations get a gigabyte on a CPU, and half of what is free on a GPU."""
    on_gpu = anatomy.device.type == "cuda"
    if memory_mb is None:
        memory_mb = torch.cuda.mem_get_info(anatomy.device)[0] >> 21 if on_gpu else _CPU_MB
    inner = getattr(anatomy.config, "intermediate_size", None)
    row_floats = 12 * anatomy.hidden + 4 * (inner if isinstance(inner, int) else 4 * anatomy.hidden)
    rows = min((memory_mb << 20) // (8 * row_floats), _MOST_ROWS["cuda" if on_gpu else "cpu"])
    return Budget(max(1, rows), row_floats, anatomy.heads, anatomy.hidden)


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's CPU allocator raises a bare RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )
