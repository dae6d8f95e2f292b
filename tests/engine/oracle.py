"""What the engine must compute, from bare hooks on one prompt at a time. Uses no fvbench code."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

_PATHS = {
    "gemma3": ("model.language_model.layers", "self_attn.o_proj"),
    "gpt2": ("transformer.h", "attn.c_proj"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense"),
    "gptj": ("transformer.h", "attn.out_proj"),
    "opt": ("model.decoder.layers", "self_attn.out_proj"),
    "falcon": ("transformer.h", "self_attention.dense"),
    "bloom": ("transformer.h", "self_attention.dense"),
    "gpt_neo": ("transformer.h", "attn.attention.out_proj"),
}


def assert_close(found, expected, tolerance=1e-4):
    """Relative to the largest expected value, which must not be zero."""
    assert found.shape == expected.shape
    assert (found - expected).abs().max() < tolerance * expected.abs().max()


class Oracle:
    def __init__(self, model):
        """Takes over the model, so give it a copy of its own."""
        if model.config._attn_implementation != "eager":
            model.set_attn_implementation("eager")
        default = "model.layers", "self_attn.o_proj"
        blocks, projection = _PATHS.get(model.config.model_type, default)
        self.model, self.blocks = model, model.get_submodule(blocks)
        self.projections = [block.get_submodule(projection) for block in self.blocks]
        self.heads = model.config.get_text_config().num_attention_heads

    @torch.no_grad()
    def run(self, prompt, edit=None, patch=None, tail=1, steered=None):
        """Logits [tokens, vocabulary], and heads and residual norms at the tail's first token.

        A patch acts there too, and an edit at `steered` tokens from there on; by default at all.
        """
        heads, norms = [], []

        def before(layer, _module, args):
            attended = args[0].clone()
            last = attended[0, -tail].view(self.heads, -1)
            heads.append(last.clone())
            if patch and patch[0] == layer:
                last[patch[1]] = patch[2]
            return (attended,)

        def after(layer, _module, _args, output):
            hidden = output[0] if isinstance(output, tuple) else output
            norms.append(hidden[0, -tail].norm())
            if edit and layer in edit:
                hidden[0, -tail:][:steered] += edit[layer]

        with ExitStack() as stack:
            for layer, projection in enumerate(self.projections):
                stack.enter_context(projection.register_forward_pre_hook(partial(before, layer)))
                stack.enter_context(self.blocks[layer].register_forward_hook(partial(after, layer)))
            logits = self.model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0]
        return logits, torch.stack(heads), torch.stack(norms)

    def probabilities(self, prompt, **intervention):
        return self.run(prompt, **intervention)[0][-1].softmax(-1)

    def head_outputs(self, prompts):
        return torch.stack([self.run(prompt)[1] for prompt in prompts])

    def effects(self, prompts, targets, means):
        effects = torch.zeros(len(prompts), len(self.blocks), self.heads)
        for prompt, target, row in zip(prompts, targets, effects, strict=True):
            for layer in range(len(self.blocks)):
                for head in range(self.heads):
                    patch = layer, head, means[layer, head]
                    row[layer, head] = self.probabilities(prompt, patch=patch)[target]
            row -= self.probabilities(prompt)[target]
        return effects

    def steer(self, prompts, targets, edits):
        """Probabilities and ranks."""
        every = [[self.probabilities(prompt, edit=edit) for edit in edits] for prompt in prompts]
        every = torch.stack([torch.stack(row) for row in every])
        own = every[range(len(prompts)), :, targets]
        return own, (every > own[..., None]).sum(-1)

    def greedy(self, prompt, edit, fed):
        logits = self.run(prompt + fed, edit, tail=1 + len(fed))[0]
        return logits[len(prompt) - 1 :].argmax(-1).tolist()


def assert_equals_oracle(engine, oracle, prompts, tolerance=1e-4):
    """Head outputs, effects and steering, for each prompt's likeliest token."""
    generator = torch.Generator().manual_seed(1)
    first, second = 0.5 * torch.randn(2, engine.hidden, generator=generator)
    edits = [{1: first}, {}, {0: first, 1: second}, {engine.layers - 1: second}]
    targets = [int(oracle.probabilities(prompt).argmax()) for prompt in prompts]
    heads = oracle.head_outputs(prompts)
    means = heads.mean(0)
    assert_close(engine.head_outputs(prompts), heads, tolerance)
    effects = engine.indirect_effects(prompts[:2], targets[:2], means)
    assert_close(effects, oracle.effects(prompts[:2], targets[:2], means), 2 * tolerance)
    probability, rank = oracle.steer(prompts, targets, edits)
    scores = engine.steer(prompts, targets, edits)
    assert_close(scores.probability, probability, tolerance)
    assert torch.equal(scores.rank, rank)
