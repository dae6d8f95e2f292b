import json

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, dynamic_module_utils

from fvbench.checkpoints import resolve
from fvbench.cli import main
from fvbench.engine.engine import Engine
from fvbench.errors import FvbenchError
from fvbench.prompts import Tokenizer
from tests import tiny
from tests.engine.oracle import DEVICES, Oracle, assert_close, assert_equals_oracle

PROMPTS = tiny.prompts(9, 5, 12)


def adapted(tmp_path, adapter, family="llama"):
    base = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "base", family))
    model = get_peft_model(base, adapter)
    tiny.randomize((name, p) for name, p in model.named_parameters() if p.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    return model


def drop_a_weight(file, part):
    weights = load_file(file)
    del weights[next(name for name in weights if part in name)]
    save_file(weights, file, {"format": "pt"})


def change_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_an_adapter_folder_equals_the_merged_model(family, device, tmp_path):
    adapter = LoraConfig(target_modules="all-linear", r=2, lora_alpha=2, task_type="CAUSAL_LM")
    merged = adapted(tmp_path, adapter, family).merge_and_unload().eval()
    engine = Engine.load(tmp_path / "adapter", device_map=device)
    assert engine.executor == "forking"
    assert_equals_oracle(engine, Oracle(merged), PROMPTS)
    assert Tokenizer.load(resolve(str(tmp_path / "adapter"))).longest == tiny.CONTEXT


def test_an_adapter_with_a_trained_output_head_equals_the_merged_model(tmp_path):
    adapter = LoraConfig(target_modules=["o_proj"], modules_to_save=["lm_head"])
    merged = adapted(tmp_path, adapter).merge_and_unload().eval()
    assert_equals_oracle(Engine.load(tmp_path / "adapter"), Oracle(merged), PROMPTS)


@pytest.mark.filterwarnings("ignore:.*adapter keys")
def test_an_adapter_that_lacks_weights_is_refused(tmp_path):
    adapted(tmp_path, LoraConfig(target_modules=["o_proj"]))
    drop_a_weight(tmp_path / "adapter/adapter_model.safetensors", "lora_B")
    with pytest.raises(FvbenchError, match=r"lacks 1 weights, such as .*lora_B"):
        Engine.load(tmp_path / "adapter")


def test_an_adapter_with_virtual_tokens_is_refused(tmp_path):
    adapted(tmp_path, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(FvbenchError, match="virtual tokens"):
        Engine.load(tmp_path / "adapter")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_bfloat16_forks_and_stays_near_float32(family, device, tmp_path):
    engine = Engine.load(tiny.save(tmp_path, family), dtype="bfloat16", device_map=device)
    assert (engine.model.dtype, engine.executor) == (torch.bfloat16, "forking")
    exact = Engine(tiny.model(family))
    heads, targets = exact.head_outputs(PROMPTS), exact.next_tokens(PROMPTS)
    assert_close(engine.head_outputs(PROMPTS), heads, 0.1)
    for search in (Engine.indirect_effects, Engine.estimated_effects):
        found, expected = (search(e, PROMPTS, targets, heads.mean(0)) for e in (engine, exact))
        assert (found - expected).norm() < 0.25 * expected.norm()


def test_the_dtype_is_float32_whatever_the_folder_holds(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert Engine.load(tmp_path, device_map="auto").model.dtype == torch.float32
    with pytest.raises(FvbenchError, match="nearest valid name is 'bfloat16'"):
        Engine.load(tmp_path, dtype="bfloat")


DAMAGE = {
    "a weight missing": (lambda f: drop_a_weight(f / "model.safetensors", "o_proj"), "lacks 1"),
    "no weights": (lambda f: (f / "model.safetensors").unlink(), "cannot load"),
    "cut short": (lambda f: (f / "model.safetensors").write_bytes(b"\x10\0\0"), "cannot load"),
    "other sizes": (lambda f: change_config(f, intermediate_size=40), "cannot load"),
    "more layers": (lambda f: change_config(f, num_hidden_layers=4), "lacks 9"),
    "an unknown type": (lambda f: change_config(f, model_type="unheard"), "cannot load"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_folder_is_refused_in_one_line(case, tmp_path):
    damage, message = DAMAGE[case]
    damage(tiny.save(tmp_path))
    with pytest.raises(FvbenchError, match=message) as refused:
        Engine.load(tmp_path)
    assert str(tmp_path) in str(refused.value)
    assert "\n" not in str(refused.value)


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_remote_code_runs_only_on_request(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder, marker = tiny.save(tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    change_config(folder, model_type="own", auto_map=classes)
    assert main(["check", str(folder)]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    assert not marker.exists()
    assert main(["check", str(folder), "--trust-remote-code"]) == 0
    assert marker.exists()
