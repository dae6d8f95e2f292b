"""The engine against recorded outputs of the code of Davidson et al."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fvbench


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("name", ["gpt2", "smollm2-135m"])
def test_engine_equals_the_authors_code(name):
    if "FVBENCH_TEST_DATA" not in os.environ:
        pytest.skip("FVBENCH_TEST_DATA does not name the folder with the reference outputs")
    stem = Path(os.environ["FVBENCH_TEST_DATA"], "reference", name)
    inputs = json.loads(stem.with_suffix(".json").read_text())
    expected = load_file(stem.with_suffix(".safetensors"))
    engine = fvbench.Engine.load(inputs["model"])
    assert engine.executor == "forking"

    means = engine.head_outputs(inputs["mean_prompts"]).mean(0)
    assert_close(means, expected["means"])
    effects = engine.indirect_effects(inputs["probe_prompts"], inputs["probe_targets"], means)
    assert_close(effects, expected["effects"])
    vector = engine.vector(means, inputs["heads"])
    assert_close(vector, expected["vector"])
    edits = [{}, *({layer: vector} for layer in inputs["steer_layers"])]
    scores = engine.steer(inputs["steer_prompts"], inputs["steer_targets"], edits)
    assert_close(scores.probability, expected["steer_probability"])
    assert torch.equal(scores.rank, expected["steer_rank"].long())
