"""Checks, when a model loads, that hooks and forks do what the method assumes."""

import random
from collections.abc import Callable

import torch
from torch import Tensor

from fvbench.checkpoints import first_line
from fvbench.engine.anatomy import Anatomy
from fvbench.engine.forking import run_forked
from fvbench.engine.interventions import Intervention, Patch
from fvbench.engine.job import Job, Output
from fvbench.engine.packing import Budget
from fvbench.engine.plain import run_plain

Executor = Callable[[Anatomy, Job, Budget, Output], None]

_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 8e-2}
"""Relative error that rounding explains."""
_LOGITS = 512


def self_check(anatomy: Anatomy, budget: Budget) -> str:
    """Refuse a model that cannot be benchmarked. Returns why forking cannot serve it, or ""."""
    _check_projections(anatomy)
    job = _probe(anatomy)
    plain = _run(run_plain, anatomy, job, budget)
    require_finite(anatomy, plain.values)
    for index, what in enumerate(["a vector added to a block", "a patched head"], start=1):
        if torch.equal(plain.values[:, index], plain.values[:, 0]):
            raise anatomy.refusal(f"{what} does not move its logits")
    if _error(plain.values[0, 0], plain.values[-1, 0]) > _TOLERANCE[anatomy.dtype]:
        raise anatomy.refusal("it gives different logits for one prompt twice")
    try:
        forked = _run(run_forked, anatomy, job, budget)
    except Exception as error:  # foreign code on shapes that it has never seen
        return f"forking failed ({first_line(error)})"
    error_found = max(_error(forked.values, plain.values), _error(forked.heads, plain.heads))
    if not error_found <= _TOLERANCE[anatomy.dtype]:
        return f"forking differs from the model's own forward pass by {error_found:.2g}"
    return ""


def require_finite(anatomy: Anatomy, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        dtype = str(anatomy.dtype).removeprefix("torch.")
        fix = "use bfloat16 or float32" if dtype == "float16" else "are its weights damaged?"
        raise anatomy.refusal(f"it computes NaN or infinity in {dtype}; {fix}")
    return values


def _check_projections(anatomy: Anatomy) -> None:
    seen = anatomy.observe(anatomy.projections)
    one_head_each = torch.eye(anatomy.heads).repeat_interleave(anatomy.head_size, 1)
    for layer in {0, anatomy.layers // 2, anatomy.layers - 1}:
        attended = seen[anatomy.projections[layer]][0][0].flatten(0, -2)[-1].float().cpu()
        rows = torch.cat([one_head_each * attended, attended[None]])
        parts = require_finite(anatomy, anatomy.project(layer, rows))
        if _error(parts[:-1].sum(0), parts[-1]) > 3 * _TOLERANCE[anatomy.dtype]:
            raise anatomy.refusal(f"the heads of block {layer} do not sum to its projection")


def _probe(anatomy: Anatomy) -> Job:
    """Prompts of two lengths that share a prefix, and the first of them again."""
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    tokens = [rng.randrange(3, min(anatomy.vocabulary, 2000)) for _ in range(10)]
    prompts = [tokens[:6], tokens[:2] + tokens[6:9], tokens[:6]]
    middle = anatomy.layers // 2
    vector = torch.randn(anatomy.hidden, generator=generator)
    patch = Patch(middle, anatomy.heads - 1, torch.randn(anatomy.head_size, generator=generator))
    interventions = [Intervention(), Intervention({middle: vector}), Intervention(patch=patch)]
    targets = torch.zeros(len(prompts), 1, dtype=torch.long)
    return Job(prompts, targets, interventions, _read_centred, trace=True)


def _read_centred(logits: Tensor, _targets: Tensor) -> Tensor:
    return logits[:, :_LOGITS] - logits[:, :_LOGITS].mean(-1, keepdim=True)


def _run(executor: Executor, anatomy: Anatomy, job: Job, budget: Budget) -> Output:
    output = Output.empty(anatomy, job, min(_LOGITS, anatomy.vocabulary))
    executor(anatomy, job, budget, output)
    return output


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))
