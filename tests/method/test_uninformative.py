import random
from collections import Counter

import numpy as np
import pytest
import torch

from fvbench import Engine
from fvbench.method.equiprobable import draw_near, equiprobable
from fvbench.method.items import demonstrated
from fvbench.method.matching import Matcher
from fvbench.method.presentations import Demonstrations, Instruction, Trial
from fvbench.method.twins import StandIn, instruction_twins, shuffled_twins
from fvbench.tasks.task import Pair
from tests import tiny
from tests.method.builders import ScriptedFilter, pairs, scorer, sizes, tokenizer

RULES = tokenizer()


@pytest.mark.parametrize("bos", ["added", None])
def test_each_drawn_token_is_as_likely_as_the_instructions_own_next_token(bos):
    rules, model = tokenizer(bos=bos), tiny.model()
    texts = ["Give the opposite of the word.", "cold", "cold"]

    def logprobs(ids):
        tokens = torch.tensor([rules.lead + ids])
        with torch.no_grad():
            return model(tokens).logits[0, :-1].log_softmax(-1)

    drawn = equiprobable(Engine(model), rules, texts, seed=0)
    assert drawn[1] != drawn[2]
    for own, twin in zip(rules.pieces(texts), drawn, strict=True):
        assert len(twin) == len(own)
        assert set(twin) <= set(rules.ordinary_ids)
        for wanted, offered, a, b in zip(logprobs(own), logprobs(twin), own, twin, strict=True):
            nearest = (offered[rules.ordinary_ids] - wanted[a]).abs().min()
            assert abs(offered[b] - wanted[a]) <= 0.1 * max(1, (nearest / 0.1).ceil()) + 1e-4


def test_tokens_are_drawn_evenly_from_the_narrowest_window_that_holds_any():
    logprobs, rng = np.array([-1.21, -1.28, -0.75, -1.35, -4], np.float32), np.random.default_rng(0)
    counts = Counter(draw_near(logprobs, -1.0, rng) for _ in range(900))
    assert set(counts) == {0, 1, 2}
    assert min(counts.values()) > 250


def test_stand_ins_are_the_nearest_in_log_probability_within_the_window():
    backend = ScriptedFilter(RULES)
    others = ["##", "$$", "**", "zz", "&&&&&&", "&"]
    matcher = Matcher(
        RULES, backend, ["cold small big"], sizes(text_pool=3, instruction_twins=3), 0
    )
    nearest = matcher.match(["&&"], others).nearest
    assert nearest["other task"] == [["$$", "##", "**"]]
    assert sorted(nearest["real text"][0]) == ["cold", "cold small", "cold small big"]
    # One pass over the line scored all three of its openings.
    assert sum(RULES.decode(ids).startswith("<s>cold") for ids in backend.scored) == 1


def test_a_twin_never_holds_its_answer_and_drawn_tokens_go_in_as_they_are():
    successes = [Trial(Pair("hot", "cold"), "Opposite."), Trial(Pair("big", "small"), "Opposite.")]
    kinds = {
        "real text": [StandIn("Opposite.", "It was cold")],
        "equiprobable": [StandIn("Opposite.", "abc", [70, 80, 90])],
    }
    twins = instruction_twins(Instruction(), scorer(RULES, []), successes, kinds, random.Random(0))
    real, drawn = twins.prompts
    assert RULES.decode(real.ids + real.answer) == "<s>It was cold\nQ: big\nA: small"
    assert drawn.ids[:4] == [*RULES.bos, 70, 80, 90]
    assert RULES.decode(drawn.ids[4:] + drawn.answer) == "\nQ: hot\nA: cold"
    assert twins.stand_ins["Opposite."] == {"real text": ["It was cold"], "equiprobable": ["abc"]}


def test_shuffled_twins_avoid_demonstrations_that_show_the_answer():
    revealing = Trial(Pair("x", "out1"), "", tuple(pairs(10)))
    fair = demonstrated(pairs(2), pairs(30)[2:], 10, seed=0)
    twins = shuffled_twins(
        Demonstrations(), scorer(RULES, []), [revealing, *fair], 2, random.Random(0)
    )
    originals = Demonstrations().prompts(fair, RULES)
    for twin, original in zip(twins.prompts, originals, strict=True):
        assert twin.answer == original.answer
        assert twin.ids != original.ids
        assert sorted(twin.ids) == sorted(original.ids)
