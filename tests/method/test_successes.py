import re
from collections import Counter

import pytest

from fvbench.errors import LeftOut
from fvbench.method.presentations import Demonstrations, Instruction, Trial
from fvbench.method.successes import Judge, find_successes, fitting
from fvbench.tasks.task import Pair
from tests.method.builders import ScriptedFilter, pairs, scorer, sizes, tokenizer

RULES = tokenizer()
TEXTS = [f"rule{index}" for index in range(8)]


def query_of(text):
    return int(re.findall(r"Q: in(\d+)", text)[-1])


def run(presentation, knows, texts=(), chance=0.0, **changes):
    judge = Judge(presentation, scorer(RULES, pairs(100)), ScriptedFilter(RULES, knows))
    return find_successes(judge, texts, pairs(100), chance, sizes(**changes), seed=0)


def test_only_prompts_that_the_model_gets_right_are_kept():
    found = run(Demonstrations(), lambda text: query_of(text) % 2 == 0, mean_prompts=30)
    assert len(found.trials) >= 30
    assert all(int(trial.query.input[2:]) % 2 == 0 for trial in found.trials)
    assert {len(trial.demonstrations) for trial in found.trials} == {10}
    assert found.accuracy == pytest.approx(0.5, abs=0.02)


def test_the_paper_takes_twenty_items_that_the_best_five_all_get_right():
    found = run(Instruction(), lambda text: query_of(text) % 10 <= int(text[4]), TEXTS)
    assert found.instructions == {f"rule{n}": (n + 1) / 10 for n in (7, 6, 5, 4, 3)}
    assert set(Counter(trial.instruction for trial in found.trials[:100]).values()) == {20}
    assert all(int(trial.query.input[2:]) % 10 <= 3 for trial in found.trials)


def test_smaller_profiles_take_any_successes_where_the_paper_leaves_the_task_out():
    def knows(text):
        return query_of(text) % 8 == int(text[4])

    shortfall = run(Instruction(), knows, TEXTS).shortfall
    assert re.match("0 items that all instructions get right.*20 are needed", shortfall)
    assert len(run(Instruction(), knows, TEXTS, common_items=False).trials) >= 20


def test_a_task_at_chance_is_left_out_with_the_numbers():
    found = run(Instruction(), lambda text: query_of(text) % 2, TEXTS, chance=0.5)
    assert re.match(r"accuracy 0\.500 .* chance, 0\.500", found.shortfall)


def test_drawing_demonstrations_stops_at_the_limit():
    found = run(Demonstrations(), lambda text: query_of(text) < 3, max_draws=50)
    assert found.shortfall.startswith("3 successful prompts in 50 prompts tried")
    assert (found.right, found.tried) == (3, 50)


def test_an_answer_that_stands_in_the_instruction_counts_as_wrong():
    judge = Judge(Instruction(), scorer(RULES, pairs(2)), ScriptedFilter(RULES))
    shown = ["Say Out1.", "Say out12.", "Say it."]
    assert judge([Trial(Pair("in1", "out1"), text) for text in shown]) == [False, True, True]


def test_instructions_are_held_to_their_length_in_tokens():
    short, long = "#" * 16, "#" * 17
    assert fitting([short, long, short], "short", RULES) == [short]
    assert fitting([long, "#" * 65], "long", RULES) == [long]
    with pytest.raises(LeftOut, match="at most 16 tokens"):
        fitting([long], "short", RULES)


def test_few_successes_still_cover_as_many_inputs_and_all_instructions():
    found = run(Instruction(), lambda text: True, TEXTS, common_items=False, mean_prompts=20)
    assert len({trial.query for trial in found.trials[:20]}) == 20
    assert Counter(trial.instruction for trial in found.trials[:20]) == dict.fromkeys(TEXTS[:5], 4)
