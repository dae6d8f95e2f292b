"""The forking executor: an intervention costs one row, from the layer where it starts."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fvbench.engine import attention
from fvbench.engine.anatomy import Anatomy, hidden_of, with_hidden
from fvbench.engine.attention import PackedAttention
from fvbench.engine.interventions import Plan
from fvbench.engine.job import Job, Output
from fvbench.engine.packing import Budget
from fvbench.engine.passes import logit_chunks, run_rows, stacked
from fvbench.engine.prefixes import Exchange


def run_forked(anatomy: Anatomy, job: Job, budget: Budget, output: Output) -> None:
    starts = [each.last_clean_layer(anatomy.layers) for each in job.interventions]
    order = sorted(range(len(starts)), key=starts.__getitem__)
    parts = -(-len(order) * job.tail // budget.rows)
    for part in range(min(parts, len(order))):
        chosen = order[part::parts]
        plan = Plan([job.interventions[index] for index in chosen], anatomy.device)
        for batch in budget.batches(job.sequences, len(chosen) * job.tail):
            sequences, again = [job.sequences[i] for i in batch], part + 1 < parts
            with anatomy.prefixes.exchange(sequences, job.tail, anatomy.device, again) as exchange:
                forks = _Forks(anatomy, exchange, plan, [starts[i] for i in chosen], job.trace)
                values = forks.run(job, job.targets[batch].to(anatomy.device))
            output.values[torch.tensor(batch)[:, None], torch.tensor(chosen)] = values
            if job.trace:
                output.heads[batch] = stacked(forks.heads)
                output.norms[batch] = stacked(forks.norms)


class _Forks:
    """One pass. The model is given all rows; hooks hold each fork back until its layer."""

    def __init__(
        self, anatomy: Anatomy, exchange: Exchange, plan: Plan, starts: Sequence[int], trace: bool
    ) -> None:
        self.anatomy, self.exchange, self.packing = anatomy, exchange, exchange.packing
        self.plan, self.starts, self.trace = plan, starts, trace
        self.clean = self.packing.tail_rows.flatten()
        self.total = self._rows_after(anatomy.layers)
        self.heads: list[Tensor] = []
        self.norms: list[Tensor] = []

    def run(self, job: Job, targets: Tensor) -> Tensor:
        """Returns [prompts, forks, tail, what the job's reader returns]."""
        packing, anatomy = self.packing, self.anatomy
        prompt_rows = torch.arange(packing.rows, device=anatomy.device)
        rows = torch.cat([prompt_rows, self.clean.repeat(len(self.starts))])
        with anatomy.borrowed(attention.NAME) as stack:
            self._attach(stack)
            normed = run_rows(anatomy, PackedAttention(self.exchange), rows)[packing.rows :]
            wanted = targets.flatten().repeat(len(self.starts)).to(normed.device)
            values = [job.read(logits, wanted[at]) for at, logits in logit_chunks(anatomy, normed)]
        return torch.unflatten(torch.cat(values), 0, (-1, *targets.shape)).transpose(0, 1).cpu()

    def _attach(self, stack: ExitStack) -> None:
        for layer, block in enumerate(self.anatomy.blocks):
            before, after = partial(self._before_block, layer), partial(self._after_block, layer)
            stack.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            stack.enter_context(block.register_forward_hook(after))
            if self.trace or layer in self.plan.patches:
                hook = partial(self._before_projection, layer)
                stack.enter_context(self.anatomy.projections[layer].register_forward_pre_hook(hook))
        if isinstance(mlp := getattr(self.anatomy.blocks[-1], "mlp", None), nn.Module):
            stack.enter_context(_only_on(mlp, self._rows_read()))

    def _rows_read(self) -> Tensor:
        """After the last attention, a prompt's earlier rows no longer matter."""
        end = self._rows_after(self.anatomy.layers - 2)
        return torch.cat([self.clean, torch.arange(self.packing.rows, end).to(self.clean)])

    def _rows_after(self, layer: int) -> int:
        return self.packing.rows + bisect.bisect_right(self.starts, layer) * len(self.clean)

    def _fork_view(self, rows: Tensor) -> Tensor:
        return torch.unflatten(rows[0, self.packing.rows :], 0, (-1, *self.packing.tail_rows.shape))

    def _last_prompt_rows(self, rows: Tensor) -> Tensor:
        return rows[0, self.packing.tail_rows[:, 0].to(rows.device)].float()

    def _before_block(self, layer: int, _block: nn.Module, *inputs: Any) -> Any:
        return self._cut(inputs, self._rows_after(layer - 1))

    def _cut(self, value: Any, rows: int) -> Any:
        """Shorten whatever has an entry per row, such as positions and rotary embeddings."""
        if isinstance(value, Tensor) and value.shape[:2] == (1, self.total):
            return value[:, :rows]
        if type(value) is tuple:
            return tuple(self._cut(item, rows) for item in value)
        if type(value) is dict:
            return {name: self._cut(item, rows) for name, item in value.items()}
        return value

    def _before_projection(self, layer: int, _module: nn.Module, args: Any) -> None:
        if self.trace:
            self.heads.append(self._last_prompt_rows(args[0]))
        if layer in self.plan.patches:
            self.plan.patch(layer, self._fork_view(args[0]))

    def _after_block(self, layer: int, _block: nn.Module, _args: Any, output: Any) -> Any:
        hidden = hidden_of(output)
        if self.trace:
            self.norms.append(self._last_prompt_rows(hidden).norm(dim=-1))
        if born := (self._rows_after(layer) - hidden.shape[1]) // len(self.clean):
            clean = hidden[:, self.clean.to(hidden.device)]
            hidden = torch.cat([hidden, clean.repeat(1, born, 1)], 1)
        if layer in self.plan.additions:
            self.plan.add(layer, self._fork_view(hidden))
        return with_hidden(output, hidden)


@contextmanager
def _only_on(module: nn.Module, rows: Tensor) -> Iterator[None]:
    """Run a module that treats rows apart on these alone; it gives zero for the others."""
    given: list[Tensor] = []

    def select(_module: nn.Module, args: Any) -> Any:
        if len(args) == 1 and args[0].ndim == 3:
            given.append(args[0])
            return args[0][:, rows.to(args[0].device)]
        return None

    def spread(_module: nn.Module, _args: Any, output: Any) -> Any:
        if not given:
            return None
        computed = hidden_of(output)
        whole = computed.new_zeros(given.pop().shape)
        whole[:, rows.to(whole.device)] = computed
        return with_hidden(output, whole)

    with module.register_forward_pre_hook(select), module.register_forward_hook(spread):
        yield
