import pytest
import torch

from fvbench import Engine, FvbenchError
from tests import tiny


def test_a_mask_given_by_position_finds_the_last_real_token():
    engine, (prompt,) = Engine(tiny.model()), tiny.prompts(4)
    padded, mask = torch.tensor([[*prompt, 2, 2]]), torch.tensor([[1, 1, 1, 1, 0, 0]])
    with engine.steering({1: tiny.noise(tiny.HIDDEN)}):
        alone = engine.model(torch.tensor([prompt])).logits
        torch.testing.assert_close(engine.model(padded, mask).logits[:, :4], alone)


def test_assisted_generation_is_refused_inside_the_context():
    engine, repeated = Engine(tiny.model()), torch.tensor([[5, 6, 7] * 3])
    with engine.steering({1: tiny.noise(tiny.HIDDEN)}), pytest.raises(FvbenchError, match="assist"):
        engine.model.generate(repeated, max_new_tokens=6, prompt_lookup_num_tokens=3)
