import re

import pytest

from fvbench.tasks.corpus import read_corpus
from fvbench.tasks.library import Library

LIST_TASKS = [
    *("adjective_v_verb", "verb_v_adjective", "animal_v_object", "color_v_animal"),
    *("fruit_v_animal", "concept_v_object", "object_v_concept"),
    *("alphabetically_first", "alphabetically_last"),
    *("choose_first_of", "choose_middle_of", "choose_last_of"),
]
TASKS = [
    *("antonym", "synonym", "present-past", "singular-plural"),
    *("capitalize", "capitalize_first_letter", "capitalize_second_letter"),
    *("capitalize_last_letter", "lowercase_first_letter", "lowercase_last_letter"),
    *("next_capital_letter", "word_length", "next_item", "prev_item"),
    *("english-french", "english-german", "english-spanish"),
    *("country-capital", "country-currency", "landmark-country", "park-country"),
    *("national_parks", "product-company"),
    *("extract_person", "extract_place", "extract_organization"),
    *(f"{name}_{size}" for name in LIST_TASKS for size in (3, 5)),
]
# The world has under 200 countries, and some have no single capital.
FEWER_PAIRS = {"country-capital": 170}


@pytest.fixture(scope="module")
def library():
    return Library()


def test_the_fifty_tasks_are_bundled(library):
    assert library.names() == sorted(TASKS)
    assert len(TASKS) == 50


@pytest.mark.parametrize("name", TASKS)
def test_a_bundled_task_is_complete(library, name):
    task = library.load(name)
    assert len(set(task.pairs)) == len(task.pairs)
    assert len(task.answers) >= FEWER_PAIRS.get(name, 200)
    assert task.origin.startswith(("generated", "model-written"))
    assert 0 < task.chance < 0.55
    assert len(task.instructions["short"]) >= 40
    assert len(task.instructions["long"]) >= 20
    assert len(list(library.other_instructions(task, 0))) > 1000


@pytest.mark.parametrize("name", TASKS)
def test_no_test_item_is_in_training_in_another_case_or_reversed(library, name):
    task = library.load(name)
    train = {(x.lower(), y.lower()) for x, _ in task.split.train for y in task.answers[x]}
    test = {(x.lower(), y.lower()) for x, _ in task.split.test for y in task.answers[x]}
    assert not {x for x, _ in test} & {x for x, _ in train}
    assert not {(y, x) for x, y in test} & train
    assert task.leaked_share(task.split.test) == 0


def test_every_currency_instruction_asks_for_the_bare_name_in_either_case(library):
    task = library.load("country-currency")
    bare = re.compile(r"(one|single|single capitalized|any)[ -]word|nationality|adjective", re.I)
    assert [t for texts in task.instructions.values() for t in texts if not bare.search(t)] == []
    assert task.answers["Australia"] == ["Dollar", "dollar"]


def test_the_bundled_corpus_has_more_texts_than_matching_needs():
    assert len(set(read_corpus("bundled"))) > 100


def test_a_bundled_task_under_another_name_is_not_its_own_other_task(tmp_path):
    library, file = Library(), tmp_path / "opposites.csv"
    antonym = library.load("antonym")
    file.write_text("input,output\n" + "".join(f"{x},{y}\n" for x, y in antonym.pairs[:50]))
    others = list(library.other_instructions(library.load(str(file)), 0))
    assert antonym.instructions["short"][0] not in others
    assert library.load("synonym").instructions["short"][0] in others
