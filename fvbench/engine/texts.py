"""Log-probabilities along texts, from the model's own forward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fvbench.engine.anatomy import Anatomy, hidden_of, with_hidden
from fvbench.engine.packing import Budget
from fvbench.engine.selfcheck import require_finite
from fvbench.ids import Ids

_LOGITS_AT_ONCE = 24 << 20


def token_logprobs(anatomy: Anatomy, texts: Sequence[Ids], budget: Budget) -> list[list[float]]:
    """Padding goes on the right, where causal attention never looks."""
    rows = min(budget.rows, _LOGITS_AT_ONCE // anatomy.vocabulary)
    waiting = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    found: dict[int, list[float]] = {}
    while len(found) < len(texts):
        longest = len(texts[waiting[len(found)]])
        batch = waiting[len(found) : len(found) + max(1, rows // longest)]
        padded = [[*texts[i], *[0] * (longest - len(texts[i]))] for i in batch]
        tokens = torch.tensor(padded, device=anatomy.device)
        with anatomy.borrowed():
            logits = anatomy.model(input_ids=tokens, use_cache=False).logits
        for index, text_logits, text in zip(batch, logits, tokens.to(logits.device), strict=True):
            end = len(texts[index])
            picked = text_logits[: end - 1].float().log_softmax(-1).gather(1, text[1:end, None])
            found[index] = require_finite(anatomy, picked)[:, 0].tolist()
    return [found[index] for index in range(len(texts))]


def decoded(anatomy: Anatomy, vector: Tensor) -> Tensor:
    def replace(_block: object, _args: object, output: Any) -> Any:
        hidden = hidden_of(output)
        return with_hidden(output, vector.to(hidden).expand_as(hidden))

    with anatomy.borrowed() as stack:
        stack.enter_context(anatomy.blocks[-1].register_forward_hook(replace))
        tokens = torch.zeros(1, 1, dtype=torch.long, device=anatomy.device)
        logits = anatomy.model(input_ids=tokens, use_cache=False).logits
    return require_finite(anatomy, logits[0, -1].float().softmax(-1).cpu())


class Continuations:
    """Several texts that grow by one token a step."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._cache: dict[str, Any] = {}

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """Append a token to each text; returns the next log-probabilities [texts, vocabulary]."""
        anatomy = self._anatomy
        column = torch.tensor(tokens, device=anatomy.device)[:, None]
        with anatomy.borrowed():
            output = anatomy.model(input_ids=column, use_cache=True, **self._cache)
        self._cache = {anatomy.cache_name: getattr(output, anatomy.cache_name)}
        return require_finite(anatomy, output.logits[:, -1].float().log_softmax(-1).cpu())
