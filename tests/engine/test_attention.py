"""Forked rows keep attention scores in float32, as the fused kernel of the prompt rows does."""

import pytest
import torch

from fvbench.engine.engine import Engine
from tests import tiny


def with_large_scores(dtype):
    """As in Pythia: queries and keys share a large offset, which softmax cancels."""
    model = tiny.model("gpt2")
    for block in model.transformer.h:
        block.attn.c_attn.bias.data[0 : 2 * tiny.HIDDEN : 8] = 300
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_attention_scores_neither_overflow_nor_round_away(dtype):
    engine, prompts = Engine(with_large_scores(dtype)), tiny.prompts(12)
    assert engine.executor == "forking"
    own, targets = engine.head_outputs(prompts)[0], engine.next_tokens(prompts)
    clean = engine.steer(prompts, targets, [{}]).probability
    assert engine.indirect_effects(prompts, targets, own).abs().max() < 0.05 * clean
