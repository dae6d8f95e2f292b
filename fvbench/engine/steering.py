"""Steering around the model's own `forward` and `generate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fvbench.engine.anatomy import Anatomy, hidden_of, with_hidden
from fvbench.errors import FvbenchError


@contextmanager
def steering(
    anatomy: Anatomy, edit: Mapping[int, Tensor], starts: Sequence[int] | None, every_token: bool
) -> Iterator[None]:
    """Add the edit at each row's last real token, so also at every token that is generated.

    With `starts`, add it from each row's given position to its end instead. Without
    `every_token`, add it only at that position, or only in the pass that reads the prompt.
    """
    masks: list[Tensor | None] = [None]
    continuing = [False]

    def note_mask(_model: nn.Module, args: Any, keywords: dict[str, Any]) -> None:
        options = dict(zip(anatomy.arguments, args, strict=False)) | keywords
        kept, cache = options.get("logits_to_keep"), options.get(anatomy.cache_name)
        continuing[0] = cache is not None and cache.get_seq_length() > 0
        if cache is not None and isinstance(kept, int) and kept > 1:
            raise FvbenchError(
                "assisted generation cannot be steered: it checks many tokens a step"
            )
        if starts is None and options.get("use_cache") is False:
            raise FvbenchError("steering needs use_cache=True: the cache holds the steered tokens")
        mask = options.get("attention_mask")
        masks[0] = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None

    def add(vector: Tensor, _block: nn.Module, _args: Any, output: Any) -> Any:
        hidden = hidden_of(output)
        if not every_token and continuing[0] and hidden.shape[1] == 1:
            return output
        steered = _positions(hidden, masks[0], starts, every_token)[..., None]
        return with_hidden(output, torch.where(steered, hidden + vector.to(hidden), hidden))

    with ExitStack() as stack:
        for model in {anatomy.model, anatomy.inner}:  # PEFT calls one or the other
            stack.enter_context(model.register_forward_pre_hook(note_mask, with_kwargs=True))
        for layer, vector in edit.items():
            stack.enter_context(anatomy.blocks[layer].register_forward_hook(partial(add, vector)))
        yield


def _positions(
    hidden: Tensor, mask: Tensor | None, starts: Sequence[int] | None, every_token: bool
) -> Tensor:
    places = torch.arange(hidden.shape[1], device=hidden.device)
    if starts is not None:
        first = torch.tensor(starts, device=hidden.device)[:, None]
        return places >= first if every_token else places == first
    if mask is None:
        return places == len(places) - 1
    return places == (mask[:, -len(places) :].to(hidden.device) * places).amax(1, keepdim=True)
