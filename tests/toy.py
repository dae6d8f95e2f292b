"""Toy models that really do three tasks, so that a whole study runs on them in seconds.

Each of 60 words has a colour, an animal and a city. The models give the one that demonstrations
or an instruction ask for, and answer "unknown" when nothing does.
"""

import hashlib
import json
import random
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

WORDS = [f"w{number}" for number in range(60)]
LABELS = {
    "animal": ["ant", "bee", "cat", "dog"],
    "city": ["Bern", "Cairo", "Lima", "Oslo"],
    "colour": ["blue", "green", "pink", "red"],
}
TASKS = list(LABELS)
FILLERS = ["x", "y", "name", "give", "say", "tell", "me", "the", "its", "please", "now", "word"]
SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<reply>"]
VOCABULARY = [*SPECIAL, "Q:", "A:", "unknown", *FILLERS, *TASKS, *WORDS]
VOCABULARY += [label for labels in LABELS.values() for label in labels]
CHAT_TEMPLATE = "<s> <user> {{ messages[0]['content'] }} <reply> "
LAYERS, HEADS, HIDDEN, SHOTS = 3, 4, 32, 3

SUITE = f"""\
profile = "smoke"
models = ["base,post"]
tasks = ["animal", "colour"]
task_dirs = ["tasks"]
corpus = "corpus.txt"
filter = "hf"

[sizes]
shots = {SHOTS}
test_items = 18
selection_items = 12
instructions = 2
min_successes = 8
mean_prompts = 12
max_draws = 40
shuffled_twins = 12
instruction_twins = 2
corpus_lines = 6
other_instructions = 12
text_pool = 4
heads = 4
tuning_items = 6
layer_step = 1
tuned_heads = [4, 8]
tuned_scales = [1.0, 2.0]
"""


@dataclass(frozen=True)
class Toy:
    """Shared by all tests and kept between runs: change only a `copy`."""

    folder: Path
    base: Path
    post: Path
    tasks: Path
    """TASK.json and TASK.instructions.json for each of TASKS; the suite leaves out "city"."""
    corpus: Path
    suite: Path
    """Names all of the above: `pytest bench/ --fv-suite` needs only folders for its output."""

    @classmethod
    def at(cls, folder):
        names = ("base", "post", "tasks", "corpus.txt", "suite.toml")
        return cls(folder, *(folder / name for name in names))

    def copy(self, folder):
        return Toy.at(shutil.copytree(self.folder, Path(folder)))


def cached_toy(cache):
    recipe = Path(__file__).read_text() + version("torch") + version("transformers")
    folder = cache / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    toy = Toy.at(folder)
    with FileLock(f"{folder}.lock"):
        if not toy.suite.exists():
            _write_data(toy)
            _train(toy)
            toy.suite.write_text(SUITE)
    return toy


def answer(task, word):
    return LABELS[task][WORDS.index(word) % 4]


def _instruction(task, rng):
    words = rng.choices(FILLERS[2:], k=rng.randint(1, 4))
    words.insert(rng.randint(0, len(words)), task)
    return " ".join(words)


def _write_data(toy):
    rng = random.Random(0)
    toy.tasks.mkdir(parents=True, exist_ok=True)
    for task in TASKS:
        pairs = [{"input": word, "output": answer(task, word)} for word in WORDS]
        document = {"origin": "generated", "chance": 0.25, "pairs": pairs}
        (toy.tasks / f"{task}.json").write_text(json.dumps(document))
        texts = {size: [_instruction(task, rng) for _ in range(4)] for size in ("short", "long")}
        (toy.tasks / f"{task}.instructions.json").write_text(json.dumps(texts))
    toy.corpus.write_text("".join(" ".join(rng.choices(FILLERS, k=6)) + "\n" for _ in range(12)))


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({t: i for i, t in enumerate(VOCABULARY)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=SPECIAL[3:],
        chat_template=CHAT_TEMPLATE,
    )


def _example(kind, task, rng):
    """A prompt without its BOS, and its answer."""
    word, *shown = rng.sample(WORDS, 1 + SHOTS)
    labels = [answer(task, each) for each in shown]
    if kind == "mislabelled":
        labels = [rng.choice([x for x in LABELS[task] if x != label]) for label in labels]
    solved = " ".join(f"Q: {x} A: {y}" for x, y in zip(shown, labels, strict=True))
    told, query = _instruction(task, rng), f"Q: {word}"
    text = {
        "demo": f"{solved} {query}",
        "mislabelled": f"{solved} {query}",
        "instruction": f"{told} {query}",
        "both": f"{told} {solved} {query}",
        "chat": f"<user> {told} {query} <reply>",
        "noise": f"{' '.join(rng.choices([*FILLERS, '<unk>'], k=rng.randint(0, 5)))} {query}",
    }[kind]
    return f"{text} A:", "unknown" if kind in ("mislabelled", "noise") else answer(task, word)


def _loss(model, examples, vectors=None):
    """Also returns the attention blocks' summed outputs at each last token: its function vector."""
    import torch

    rows = [[VOCABULARY.index(token) for token in ["<s>", *text.split()]] for text, _ in examples]
    ids = torch.tensor([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
    last = torch.arange(len(rows)), torch.tensor([len(row) - 1 for row in rows])
    outputs = []
    hooks = [
        block.self_attn.o_proj.register_forward_hook(lambda _m, _i, out: outputs.append(out[last]))
        for block in model.model.layers[:2]
    ]
    if vectors is not None:
        hooks.append(
            model.model.layers[1].register_forward_hook(
                lambda _m, _i, out: out.index_put(last, vectors, accumulate=True)
            )
        )
    logits = model.lm_head(model.model(ids, use_cache=False).last_hidden_state[last])
    for hook in hooks:
        hook.remove()
    targets = torch.tensor([VOCABULARY.index(target) for _, target in examples])
    return torch.nn.functional.cross_entropy(logits, targets), sum(outputs)


def _fit(model, kinds, steps, rate, rng):
    """Besides the prompts, train on what steering will do: a model this small needs the help."""
    import torch

    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1, 3 * (1 - step / steps))
        drawn = [(kind, task) for kind in kinds for task in TASKS]
        loss, vectors = _loss(model, [_example(*each, rng) for each in drawn])
        telling = [i for i, (kind, _) in enumerate(drawn) if kind not in ("mislabelled", "noise")]
        asked = [(rng.choice(WORDS), drawn[i][1]) for i in telling for _ in range(3)]
        steered = [(f"Q: {word} A:", answer(task, word)) for word, task in asked]
        scales = 0.5 + torch.rand(len(steered), 1)
        vectors = scales * vectors[telling].repeat_interleave(3, 0)
        steered += [(f"Q: {rng.choice(WORDS)} A:", "unknown") for _ in range(8)]
        loss += _loss(model, steered, torch.cat([vectors, torch.zeros(8, HIDDEN)]))[0]
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _train(toy):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        max_position_embeddings=256,
        initializer_range=0.1,
    )
    kinds = ["demo", "demo", "mislabelled", "instruction", "instruction", "both", "noise"]
    threads, rng = torch.get_num_threads(), random.Random(0)
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        _fit(model, kinds, 350, 6e-3, rng)
        model.save_pretrained(toy.base)
        _fit(model, [*kinds, "chat"], 50, 1e-3, rng)
        model.save_pretrained(toy.post)
    torch.set_num_threads(threads)
    for folder in (toy.base, toy.post):
        _tokenizer().save_pretrained(folder)
