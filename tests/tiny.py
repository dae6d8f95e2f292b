"""Tiny random models and tokenizers.

Weights are drawn so that attention is sharp and every head moves the logits. With the usual
initialization, a wrong mask or a lost intervention would hide within any tolerance.
"""

import random

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCABULARY, LAYERS, HEADS, HIDDEN, CONTEXT, WINDOW = 384, 3, 4, 32, 256, 8

_SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "hidden_size": HIDDEN,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_DENSE = {"intermediate_size": 48, "max_position_embeddings": CONTEXT}
_GROUPED = _DENSE | {"num_key_value_heads": 2}
_ALTERNATING = _GROUPED | {
    "head_dim": 16,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_GEMMA = _ALTERNATING | {"query_pre_attn_scalar": 12}

LISTED = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "mixtral": _GROUPED | _EXPERTS,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 16},
    "olmo2": _GROUPED,
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "phi3": _GROUPED,
    "gpt2": {"n_positions": CONTEXT},
    "gpt_neox": _DENSE,
    "gptj": {"n_positions": CONTEXT, "rotary_dim": 4},
}
UNLISTED = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "max_position_embeddings": CONTEXT},
    "falcon": {},
    "bloom": {},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": WINDOW},
    "cohere": _GROUPED | {"logit_scale": 0.5},
    "granite": _GROUPED
    | {"logits_scaling": 2.0, "residual_multiplier": 0.7, "attention_multiplier": 0.3},
    "stablelm": _GROUPED,
    "gpt_oss": _ALTERNATING | _EXPERTS | {"rope_parameters": {"rope_type": "default"}},
}
FAMILIES = LISTED | UNLISTED

_TEXT = (
    "Q: hot\nA: cold\n\nQ: U.S.\nA: Washington\n\nQ: (a)\nA: first\n\nQ: four\nA: 5\n\n"
    "Give the opposite of the word.\nQ: big\nA: small\n\n"
)
_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s"
"""As in Llama 3: punctuation takes the newlines after it, and a digit never takes a space."""


def config(family="llama", **settings):
    settings = _SIZES | FAMILIES.get(family, _GROUPED) | settings
    if family != "gemma3":
        return AutoConfig.for_model(family, **settings)
    # As deep and as wide as the text model, so that only structure tells them apart.
    vision = {name: _SIZES[name] for name in ("num_hidden_layers", "num_attention_heads")}
    vision |= {"hidden_size": HIDDEN, "intermediate_size": 48, "image_size": 8, "patch_size": 4}
    return transformers.Gemma3Config(
        text_config=settings, vision_config=vision, mm_tokens_per_image=4
    )


def model(family="llama", seed=0, **settings):
    """`family` is a `model_type` of transformers; `settings` go to its configuration."""
    factory = AutoModelForImageTextToText if family == "gemma3" else AutoModelForCausalLM
    built = factory.from_config(config(family, **settings)).eval()
    randomize(built.named_parameters(), seed)
    return built


@torch.no_grad()
def randomize(named_parameters, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for _, parameter in named_parameters:
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:  # norms stay near their neutral value, and biases matter
            parameter.copy_(parameter.round() + 0.2 * noise)
        else:
            parameter.copy_(1.3 * HIDDEN**-0.5 * noise)


def tokenizer(bos="added", words=_WORDS, **options):
    """A byte-level BPE whose BOS is "added" by itself, "silent", "shared" as in GPT-2, or None."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<pad>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_TEXT], trainer)
    if bos == "added":
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    roles = {
        "shared": {"bos_token": "<s>", "eos_token": "<s>", "pad_token": "<s>"},
        None: {"eos_token": "</s>"},
    }.get(bos, {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"})
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles | options)


def save(folder, family="llama", seed=0, bos="added", **settings):
    """A checkpoint folder with a model and a tokenizer."""
    model(family, seed, **settings).save_pretrained(folder)
    tokenizer(bos).save_pretrained(folder)
    return folder


def prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(4, VOCABULARY) for _ in range(length)] for length in lengths]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
