"""Keys and values that are kept between calls change the work, and never a result."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fvbench.engine.engine import Engine
from fvbench.engine.prefixes import Prefixes
from tests import tiny
from tests.engine.oracle import DEVICES
from tests.engine.test_properties import (
    assert_same,
    budgets,
    edit_lists,
    loaded,
    related_prompts,
    results,
    seeded,
)

(PREFIX,) = tiny.prompts(20)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@seeded
@given(related_prompts(), edit_lists, budgets, st.sampled_from([1, 3, 8, 20, 500]))
def test_results_do_not_depend_on_what_was_kept(family, device, prompts, edits, rows, capacity):
    fresh = loaded(family, device, "forking")
    engine = Engine(fresh.model)
    engine.budget = dataclasses.replace(engine.budget, rows=rows, kept=capacity)
    means = tiny.noise(engine.layers, engine.heads, engine.head_size)
    with engine.frozen():
        for some in ([[*prompt, 5] for prompt in prompts[1:]], prompts):
            asked = some, [5] * len(some), means
            assert_same(engine.estimated_effects(*asked), fresh.estimated_effects(*asked))
            assert_same(results(engine, some, edits), results(fresh, some, edits))


def rows_run(engine, call):
    """How many rows enter the first block."""
    rows = []
    with engine.anatomy.blocks[0].register_forward_hook(
        lambda _, a, __: rows.append(a[0].shape[1])
    ):
        call()
    return sum(rows)


def asking(engine, prefix, *questions):
    return rows_run(engine, lambda: engine.next_tokens([[*prefix, q, 9] for q in questions]))


def test_an_instruction_runs_once_over_the_rounds_of_a_selection():
    engine = Engine(tiny.model(), frozen=True)
    assert [asking(engine, PREFIX, 5, 6), asking(engine, PREFIX, 7, 8)] == [24, 4]
    engine.forget()
    assert asking(engine, PREFIX, 7, 8) == 24


def test_an_answer_is_followed_only_under_the_edits_that_begin_it():
    engine, edits = Engine(tiny.model(), frozen=True), [{}, {0: 9 * tiny.noise(tiny.HIDDEN)}]
    (clean,), (steered,) = engine.greedy([PREFIX], edits, [[]]).tokens[0]
    assert clean != steered
    rows = []
    with engine.model.lm_head.register_forward_hook(lambda *call: rows.append(len(call[2]))):
        entered = rows_run(engine, lambda: engine.greedy([PREFIX], edits, [[steered, 5, 6]]))
    assert (entered, rows) == (20 + 4, [2, 2, 2, 4])


def test_the_prefix_that_was_used_longest_ago_makes_room():
    engine = Engine(tiny.model(), frozen=True)
    engine.anatomy.prefixes = Prefixes(20)
    first, second, third = tiny.prompts(10, 10, 10)
    order = first, second, first, third, first, second
    assert [asking(engine, prefix, 5, 6) for prefix in order] == [14, 14, 4, 14, 4, 14]


def test_a_pass_that_fails_half_way_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    engine, prompts = Engine(tiny.model(), frozen=True), [[*PREFIX, 5], [*PREFIX, 6]]
    with (
        engine.anatomy.blocks[1].register_forward_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        engine.head_outputs(prompts)
    assert_same(engine.head_outputs(prompts), Engine(engine.model).head_outputs(prompts))


def test_running_out_of_memory_keeps_less_from_then_on(monkeypatch):
    def table(prefixes, *asked, real=Prefixes.table):
        if prefixes.capacity > 5000:
            raise MemoryError
        return real(prefixes, *asked)

    monkeypatch.setattr(Prefixes, "table", table)
    assert Engine(tiny.model(), frozen=True).executor == "forking"
    engine, budgets = Engine(tiny.model()), []
    for _ in range(2):
        with engine.frozen():
            asking(engine, PREFIX, 5, 6)
        budgets.append(engine.budget)
    assert budgets[0] == budgets[1]
    assert 0 < engine.budget.kept <= 5000


def test_the_self_check_covers_what_is_kept(monkeypatch):
    monkeypatch.setattr(Prefixes, "table", lambda _, __, like: torch.ones(len(like), 99, 8))
    assert "differs" in Engine(tiny.model()).fallback


def test_what_was_kept_in_inference_mode_serves_outside_it():
    engine = Engine(tiny.model(), frozen=True)
    with torch.inference_mode():
        asking(engine, PREFIX[:10], 5, 6)
    assert asking(engine, PREFIX, 5, 6) == 14


def test_weights_may_change_after_the_frozen_context():
    engine, prompts = Engine(tiny.model()), [[*PREFIX, 5], [*PREFIX, 6]]
    with engine.frozen():
        before = engine.head_outputs(prompts)
    engine.model.model.layers[0].self_attn.v_proj.weight.data *= 2
    torch.testing.assert_close(engine.head_outputs(prompts)[:, 0], 2 * before[:, 0])


def test_texts_are_scored_without_running_a_common_prefix_twice_or_a_last_token():
    engine, texts = Engine(tiny.model()), [[*PREFIX, 5, 6], [*PREFIX, 7, 8]]
    assert rows_run(engine, lambda: engine.token_logprobs(texts)) == 22
    assert_same(
        *(e.token_logprobs(texts) for e in (engine, Engine(engine.model, executor="plain")))
    )
