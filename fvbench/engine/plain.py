"""The plain executor: one whole forward pass per prompt and intervention.

It is the oracle for forking, and serves the architectures that forking cannot. Batches hold
sequences of one length, so there is no padding, mask or position to get wrong.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fvbench.engine.anatomy import Anatomy, hidden_of, with_hidden
from fvbench.engine.interventions import Intervention, Plan
from fvbench.engine.job import Job, Output
from fvbench.engine.packing import Budget


def run_plain(anatomy: Anatomy, job: Job, budget: Budget, output: Output) -> None:
    by_length: dict[int, list[int]] = defaultdict(list)
    for index, sequence in enumerate(job.sequences):
        by_length[len(sequence)].append(index)
    for length, indices in by_length.items():
        at_once = max(1, int(budget.rows / budget.cost(length, 1, length)))
        for chosen in _chunks(range(len(job.interventions)), at_once):
            for batch in _chunks(indices, max(1, at_once // len(chosen))):
                values = _Pass(anatomy, job, batch, [job.interventions[i] for i in chosen]).run()
                output.values[torch.tensor(batch)[:, None], torch.tensor(chosen)] = values
        if job.trace:
            for batch in _chunks(indices, at_once):
                clean = _Pass(anatomy, job, batch, [Intervention()])
                clean.run()
                output.heads[batch] = torch.stack([part.cpu() for part in clean.heads], 1)
                output.norms[batch] = torch.stack([part.cpu() for part in clean.norms], 1)


def _chunks(items: Sequence[int], size: int) -> Iterator[list[int]]:
    return (list(items[start : start + size]) for start in range(0, len(items), size))


class _Pass:
    def __init__(
        self, anatomy: Anatomy, job: Job, batch: list[int], interventions: Sequence[Intervention]
    ) -> None:
        self.anatomy, self.job, self.batch = anatomy, job, batch
        self.plan, self.copies = Plan(interventions, anatomy.device), len(interventions)
        self.heads: list[Tensor] = []
        self.norms: list[Tensor] = []

    def run(self) -> Tensor:
        """Returns [prompts, interventions, tail, what the job's reader returns]."""
        anatomy, job = self.anatomy, self.job
        tokens = torch.tensor([job.sequences[i] for i in self.batch], device=anatomy.device)
        options = {"logits_to_keep": job.tail} if anatomy.keeps_logits else {}
        with anatomy.borrowed(fast=False) as stack:
            for layer, block in enumerate(anatomy.blocks):
                hook = partial(self._before_projection, layer)
                stack.enter_context(anatomy.projections[layer].register_forward_pre_hook(hook))
                stack.enter_context(block.register_forward_hook(partial(self._after_block, layer)))
            tokens = tokens.repeat(self.copies, 1)
            logits = anatomy.model(input_ids=tokens, use_cache=False, **options).logits
        targets = job.targets[self.batch]
        wanted = targets.flatten().repeat(self.copies).to(logits.device)
        values = job.read(logits[:, -job.tail :].flatten(0, 1).float(), wanted)
        return torch.unflatten(values, 0, (self.copies, *targets.shape)).transpose(0, 1).cpu()

    def _tails(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (self.copies, -1))[:, :, -self.job.tail :]

    def _before_projection(self, layer: int, _module: nn.Module, args: Any) -> Any:
        attended = args[0].clone()
        self.heads.append(self._tails(attended)[0, :, 0].to(torch.float32, copy=True))
        self.plan.patch(layer, self._tails(attended))
        return attended, *args[1:]

    def _after_block(self, layer: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        hidden = hidden_of(output).clone()
        self.norms.append(self._tails(hidden)[0, :, 0].float().norm(dim=-1))
        self.plan.add(layer, self._tails(hidden))
        return with_hidden(output, hidden)
