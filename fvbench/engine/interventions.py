"""Interventions, gathered by layer so that each layer applies all of its own at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Patch(NamedTuple):
    layer: int
    head: int
    value: Tensor


@dataclass(frozen=True)
class Intervention:
    """Vectors added to block outputs, or one head's output replaced. Empty is the clean run."""

    additions: Mapping[int, Tensor] = field(default_factory=dict)
    patch: Patch | None = None

    def last_clean_layer(self, layers: int) -> int:
        """The last block that computes the same as in the clean run; -1 if there is none."""
        return min([*self.additions, self.patch.layer - 1 if self.patch else layers - 1])


class Plan:
    """Applies interventions, in place, to tensors of [interventions, prompts, tokens, width]."""

    def __init__(self, interventions: Sequence[Intervention], device: torch.device) -> None:
        additions: dict[int, list[tuple[int, Tensor]]] = defaultdict(list)
        patches: dict[int, list[tuple[int, int, Tensor]]] = defaultdict(list)
        for index, intervention in enumerate(interventions):
            for layer, vector in intervention.additions.items():
                additions[layer].append((index, vector))
            if patch := intervention.patch:
                patches[patch.layer].append((index, patch.head, patch.value))
        self.additions = {layer: _columns(rows, device) for layer, rows in additions.items()}
        self.patches = {layer: _columns(rows, device) for layer, rows in patches.items()}

    def add(self, layer: int, hidden: Tensor) -> None:
        if layer in self.additions:
            index, vectors = (part.to(hidden.device) for part in self.additions[layer])
            hidden[index] += vectors.to(hidden.dtype)[:, None, None]

    def patch(self, layer: int, attended: Tensor) -> None:
        if layer in self.patches:
            index, heads, values = (part.to(attended.device) for part in self.patches[layer])
            by_head = attended.unflatten(-1, (-1, values.shape[-1]))
            by_head[index, :, :, heads] = values.to(attended.dtype)[:, None, None]


def _columns(rows: Sequence[tuple[int | Tensor, ...]], device: torch.device) -> list[Tensor]:
    *indices, vectors = zip(*rows, strict=True)
    return [*(torch.tensor(i, device=device) for i in indices), torch.stack(vectors).to(device)]
