"""How large a batch may be."""

import torch

from fvbench.engine.anatomy import Anatomy
from fvbench.engine.packing import Budget

_CPU_MB = 1024
_MOST_ROWS = {"cpu": 1536, "cuda": 8000}
"""More rows make the matrix products no faster, and on a CPU they overflow its caches."""
_MOST_KEPT_TOKENS = 16384


def plan_budget(anatomy: Anatomy, memory_mb: int | None) -> Budget:
    """By default activations get a gigabyte on a CPU, and half of what is free on a GPU."""
    on_gpu = anatomy.device.type == "cuda"
    if memory_mb is None:
        memory_mb = torch.cuda.mem_get_info(anatomy.device)[0] >> 21 if on_gpu else _CPU_MB
    inner = getattr(anatomy.config, "intermediate_size", None)
    row_floats = 12 * anatomy.hidden + 4 * (inner if isinstance(inner, int) else 4 * anatomy.hidden)
    rows = min((memory_mb << 20) // (8 * row_floats), _MOST_ROWS["cuda" if on_gpu else "cpu"])
    kept = min((memory_mb << 19) // _bytes_per_token(anatomy), _MOST_KEPT_TOKENS)
    return Budget(max(1, rows), row_floats, anatomy.heads, anatomy.hidden, kept)


def _bytes_per_token(anatomy: Anatomy) -> int:
    """Of keys and values. Those kept between passes get half as much again as the activations."""
    heads = getattr(anatomy.config, "num_key_value_heads", None) or anatomy.heads
    return 2 * anatomy.layers * heads * anatomy.head_size * anatomy.dtype.itemsize


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's CPU allocator raises a bare RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )
