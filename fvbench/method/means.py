"""Step 2: each head's mean output over successful prompts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fvbench.errors import LeftOut
from fvbench.prompts import Prompt
from fvbench.store import Stored
from fvbench.suite import Sizes

if TYPE_CHECKING:
    from fvbench.engine.engine import Engine


class Means(Stored):
    values: np.ndarray
    """[layers, heads, head size]"""
    used: list[int]
    """Indices of the prompts in the means."""
    disagreements: int


def mean_outputs(engine: "Engine", prompts: Sequence[Prompt], sizes: Sizes) -> Means:
    """Only prompts that this model gets right count, whatever the filter said."""
    total = np.zeros((engine.layers, engine.heads, engine.head_size))
    used: list[int] = []
    tried = 0
    while batch := prompts[tried : tried + sizes.mean_prompts - len(used)]:
        trace = engine.trace([prompt.ids for prompt in batch])
        right = np.flatnonzero(trace.greedy.numpy() == [prompt.target for prompt in batch])
        total += trace.heads.numpy()[right].sum(0, dtype=np.float64)
        used += (tried + right).tolist()
        tried += len(batch)
    if len(used) < min(sizes.min_successes, sizes.mean_prompts):
        raise LeftOut(
            f"the Hugging Face model gets only {len(used)} of the {tried} prompts right "
            f"that the filter passed; {sizes.min_successes} are needed"
        )
    values = (total / len(used)).astype(np.float32)
    return Means(values=values, used=used, disagreements=tried - len(used))
