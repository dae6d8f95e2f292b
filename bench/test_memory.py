"""Peak memory of whole runs, as ratios: `pytest bench/test_memory.py -m speed`."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.speed

VOCABULARY, HIDDEN = 128_000, 192  # about 100 MB of weights
FLAT = 1.15
"""Models that stayed in memory, or logits kept for every item, would come to more."""

SUITE = """
profile = "smoke"
tasks = ["agree.json"]
variants = ["demo", "joint", "transfer"]
filter = "hf"
device_map = "cpu"
memory_mb = 64
[sizes]
shots = 3
heads = 4
instruction_twins = 2
"""
ITEMS = {"test_items": 40, "selection_items": 40, "mean_prompts": 20, "tuning_items": 10}

# A process starts with its parent's peak as its own, so a small one stands in between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "fvbench", "run", *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def save_agreeable_model(folder):
    """Random but for one direction, so that it always says "yes" and passes every filter."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "yes", "Q:", "A:", *(f"w{number}" for number in range(VOCABULARY - 5))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>"
    )
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=HIDDEN,
        num_hidden_layers=3,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    embeddings = model.get_input_embeddings().weight.data
    embeddings[:, 0], embeddings[words.index("yes"), 0] = 2, 3
    model.save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Ten checkpoints that differ in their configuration only, a task and a suite."""
    folder = tmp_path_factory.mktemp("memory")
    save_agreeable_model(folder / "model")
    for step in range(10):
        (folder / f"step{step}").mkdir()
        (folder / f"step{step}" / "step.json").write_text(str(step))
        for file in (folder / "model").iterdir():
            os.link(file, folder / f"step{step}" / file.name)
    pairs = [{"input": f"w{number}", "output": "yes"} for number in range(1400)]
    (folder / "agree.json").write_text(json.dumps({"chance": 0.01, "pairs": pairs}))
    (folder / "agree.instructions.txt").write_text("w1 w2\nw3 w4 w5\n")
    (folder / "suite.toml").write_text(SUITE)
    return folder


def peak_mb(folder, checkpoints, factor):
    from fvbench.results.records import Results

    name = f"{checkpoints}x{factor}"
    arguments = [
        *("--fv-suite=suite.toml", f"--fv-cache={name}", f"--fv-reports={name}", "-k", "steering"),
        f"--fv-model={','.join(f'step{step}' for step in range(checkpoints))}",
        *(f"--fv-set=sizes.{size}={count * factor}" for size, count in ITEMS.items()),
        f"--fv-set=sizes.max_draws={60 * factor}",
    ]
    environment = {k: v for k, v in os.environ.items() if k != "GITHUB_STEP_SUMMARY"}
    command = [sys.executable, "-c", _LAUNCHER, *arguments]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results = Results.load(folder / name)
    assert len({model.weights for model in results.models.values()}) == checkpoints
    assert all(case.measurements for case in results.cases)
    assert {len(row.steered) for _, row in results.rows()} == {ITEMS["test_items"] * factor}
    return int(run.stdout.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10)


@pytest.fixture(scope="module")
def smallest(folder):
    return peak_mb(folder, checkpoints=1, factor=1)


@pytest.mark.parametrize(
    ("checkpoints", "factor"), [(10, 1), (1, 10)], ids=["checkpoints", "items"]
)
def test_peak_memory_at_ten_times_the(folder, smallest, checkpoints, factor, record_property):
    peak = peak_mb(folder, checkpoints, factor)
    record_property("peak RSS", f"{smallest:.0f} MB -> {peak:.0f} MB")
    record_property("ratio", f"{peak / smallest:.2f}")
    assert peak / smallest < FLAT
