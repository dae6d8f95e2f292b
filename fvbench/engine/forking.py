"""The forking executor: an intervention costs one row, from the layer where it starts."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fvbench.engine import attention
from fvbench.engine.anatomy import Anatomy, hidden_of, with_hidden
from fvbench.engine.attention import PackedAttention
from fvbench.engine.interventions import Plan
from fvbench.engine.job import Job, Output, read_probability
from fvbench.engine.packing import Budget, Packing
from fvbench.ids import Ids

_LOGITS_AT_ONCE = 5 << 20
"""On a CPU, larger blocks leave the cache and are mapped afresh from the system each time."""
_ESTIMATED_AT_ONCE = 32
"""Prompts whose keys and values, in all layers, are kept for a backward pass."""


class _ReachedHead(Exception):
    """Stops the model before it computes logits for every row."""


def run_forked(anatomy: Anatomy, job: Job, budget: Budget, output: Output) -> None:
    starts = [each.last_clean_layer(anatomy.layers) for each in job.interventions]
    order = sorted(range(len(starts)), key=starts.__getitem__)
    parts = -(-len(order) * job.tail // budget.rows)
    for part in range(min(parts, len(order))):
        chosen = order[part::parts]
        plan = Plan([job.interventions[index] for index in chosen], anatomy.device)
        for batch in budget.batches(job.sequences, len(chosen) * job.tail):
            packing = Packing([job.sequences[i] for i in batch], job.tail, anatomy.device)
            forks = _Forks(anatomy, packing, plan, [starts[i] for i in chosen], job.trace)
            values = forks.run(job, job.targets[batch].to(anatomy.device))
            output.values[torch.tensor(batch)[:, None], torch.tensor(chosen)] = values
            if job.trace:
                output.heads[batch] = _stacked(forks.heads)
                output.norms[batch] = _stacked(forks.norms)


class _Forks:
    """One pass. The model is given all rows; hooks hold each fork back until its layer."""

    def __init__(
        self, anatomy: Anatomy, packing: Packing, plan: Plan, starts: Sequence[int], trace: bool
    ) -> None:
        self.anatomy, self.packing, self.plan = anatomy, packing, plan
        self.starts, self.trace = starts, trace
        self.clean = packing.tail_rows.flatten()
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
            normed = _forward(anatomy, PackedAttention(packing), rows)[packing.rows :]
            at_once = _LOGITS_AT_ONCE * (1 if normed.is_cpu else 8) // anatomy.vocabulary or 1
            wanted = targets.flatten().repeat(len(self.starts)).to(normed.device)
            values = [
                job.read(anatomy.logits(part).float(), part_targets)
                for part, part_targets in zip(
                    normed.split(at_once), wanted.split(at_once), strict=True
                )
            ]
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


def _forward(anatomy: Anatomy, attend: PackedAttention, rows: Tensor) -> Tensor:
    """Run the packing's `rows` and return the output head's input."""
    normed: list[Tensor] = []

    def stop(_head: nn.Module, args: Any) -> None:
        normed.append(args[0][0])
        raise _ReachedHead

    tokens, positions = attend.packing.tokens[None, rows], attend.packing.positions[None, rows]
    hook = anatomy.output_head.register_forward_pre_hook(stop)
    with hook, attend.active(), suppress(_ReachedHead):
        anatomy.model(input_ids=tokens, position_ids=positions, use_cache=False)
    if len(attend.windows) != anatomy.layers:
        raise anatomy.refusal("its attention cannot be replaced")
    return normed[0]


def passes_its_window(anatomy: Anatomy) -> bool:
    """Some models put a sliding window only into their mask, which forking does not see."""
    attend = PackedAttention(Packing([[3]], 1, anatomy.device))
    with anatomy.borrowed(attention.NAME):
        _forward(anatomy, attend, attend.packing.tail_rows[0])
    return any(attend.windows)


def estimate_forked(
    anatomy: Anatomy, prompts: Sequence[Ids], targets: Tensor, means: Tensor, budget: Budget
) -> Tensor:
    """First-order effects of all heads, from one backward pass through the last token."""
    effects = torch.empty(len(prompts), anatomy.layers, anatomy.heads)
    for batch in budget.batches(prompts, extra_rows=budget.rows // _ESTIMATED_AT_ONCE // 2):
        packing = Packing([prompts[i] for i in batch], 1, anatomy.device)
        probability, outputs, slopes = _slopes(anatomy, packing, targets[batch])
        moves = (slopes * (means.flatten(1) - outputs)).unflatten(-1, (anatomy.heads, -1)).sum(-1)
        effects[batch] = probability[..., None] * moves
    return effects


def _slopes(anatomy: Anatomy, packing: Packing, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The target's probability, the heads' outputs, and the slope of its log in each of them."""
    attend = PackedAttention(packing, keep=True)
    outputs: list[Tensor] = []

    def watch(_module: nn.Module, args: Any) -> None:
        outputs.append(args[0].requires_grad_())

    with anatomy.borrowed(attention.NAME) as stack:
        _forward(anatomy, attend, torch.arange(packing.rows, device=anatomy.device))
        attend.replay()
        stack.enter_context(torch.enable_grad())
        for projection in anatomy.projections:
            stack.enter_context(projection.register_forward_pre_hook(watch))
        logits = anatomy.logits(_forward(anatomy, attend, packing.tail_rows[:, 0])).float()
        targets = targets.to(logits.device)
        loss = nn.functional.cross_entropy(logits, targets, reduction="sum")
        slopes = torch.autograd.grad(-loss, outputs)
    probability = read_probability(logits.detach(), targets).cpu()
    return probability, _stacked([o[0].detach() for o in outputs]), _stacked([s[0] for s in slopes])


def _stacked(per_layer: Sequence[Tensor]) -> Tensor:
    """[prompts, layers, ...] on the CPU, in one transfer."""
    return torch.stack([part.to(per_layer[0].device) for part in per_layer], 1).float().cpu()
