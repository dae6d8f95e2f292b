import torch

from fvbench import Engine
from tests import tiny


def test_a_frozen_engine_computes_the_same():
    model, prompts = tiny.model("qwen2"), tiny.prompts(3, 9)
    expected = Engine(model, executor="plain").head_outputs(prompts)
    torch.testing.assert_close(Engine(model, frozen=True).head_outputs(prompts), expected)


def test_an_engine_that_is_not_frozen_follows_weights_that_change_in_place():
    model, prompts = tiny.model(), tiny.prompts(3, 9)
    engine = Engine(model)
    before = engine.head_outputs(prompts)
    model.model.layers[0].self_attn.v_proj.weight.data *= 2
    torch.testing.assert_close(engine.head_outputs(prompts)[:, 0], 2 * before[:, 0])
