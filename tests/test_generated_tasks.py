"""The generated tasks match their generator, and their labels follow the stated rules."""

import calendar
import json
import re
import string
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

TASKS = Path(__file__).resolve().parents[1] / "tasks"
SIZES = (3, 5)
CONCEPTS = ("adjectives", "verbs", "abstract_nouns")
ENTITIES = ("person", "place", "organization")
WORD_RULES = {
    "capitalize": lambda word: word[0].upper() + word[1:],
    "capitalize_first_letter": lambda word: word.upper()[0],
    "capitalize_second_letter": lambda word: word.upper()[1],
    "capitalize_last_letter": lambda word: word.upper()[-1],
    "lowercase_first_letter": lambda word: word.lower()[0],
    "lowercase_last_letter": lambda word: word.lower()[-1],
    "next_capital_letter": lambda word: string.ascii_uppercase.partition(word[0].upper())[2][0],
    "word_length": lambda word: f"{len(word)}",
}
CATEGORIES = {
    "adjective_v_verb": (["adjectives"], ["verbs"]),
    "verb_v_adjective": (["verbs"], ["adjectives"]),
    "animal_v_object": (["animals"], ["objects"]),
    "color_v_animal": (["colors"], ["animals"]),
    "fruit_v_animal": (["fruits"], ["animals"]),
    "concept_v_object": (CONCEPTS, ["objects"]),
    "object_v_concept": (["objects"], CONCEPTS),
}
SELECTIONS = {
    "alphabetically_first": lambda items, answer: all(answer <= item for item in items),
    "alphabetically_last": lambda items, answer: all(answer >= item for item in items),
    "choose_first_of": lambda items, answer: items.index(answer) == 0,
    "choose_middle_of": lambda items, answer: items.index(answer) == items[::-1].index(answer),
    "choose_last_of": lambda items, answer: items[::-1].index(answer) == 0,
}
LIST_TASKS = {f"{stem}_{size}": size for stem in [*CATEGORIES, *SELECTIONS] for size in SIZES}
SEQUENCE_STEPS = {"next_item": 1, "prev_item": -1}
NAMES = [*WORD_RULES, *SEQUENCE_STEPS, *LIST_TASKS, *(f"extract_{kind}" for kind in ENTITIES)]

NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen twenty"""
ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""


def read(name):
    return json.loads((TASKS / f"{name}.json").read_text(encoding="utf-8"))


def pairs(name):
    return [(pair["input"], pair["output"]) for pair in read(name)["pairs"]]


def words(*names):
    paths = [TASKS / "words" / f"{name}.txt" for name in names]
    return [word for path in paths for word in path.read_text(encoding="utf-8").splitlines()]


def roman(number):
    units = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
    return "x" * (number // 10) + units[number % 10]


def test_generator_reproduces_committed_files(tmp_path):
    subprocess.run([sys.executable, TASKS / "generate.py", tmp_path], check=True)
    assert sorted(path.stem for path in tmp_path.iterdir()) == sorted(NAMES)
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (TASKS / path.name).read_bytes(), path.name


def test_categories_are_disjoint():
    entities = [f"{kind}s" for kind in ENTITIES]
    entries = words(*CONCEPTS, "animals", "colors", "fruits", "objects", *entities)
    assert [word for word, n in Counter(map(str.lower, entries)).items() if n > 1] == []


@pytest.mark.parametrize("name", NAMES)
def test_size_and_chance(name):
    inputs, outputs = zip(*pairs(name), strict=True)
    assert len(set(inputs)) == len(inputs)
    assert len(inputs) >= 200 if name in SEQUENCE_STEPS else len(inputs) == 400
    majority = Counter(outputs).most_common(1)[0][1] / len(outputs)
    expected = 1 / LIST_TASKS[name] if name in LIST_TASKS else majority
    if name.startswith("extract_"):
        entities = set(words(*(f"{kind}s" for kind in ENTITIES)))
        named = [len(entities.intersection(re.findall(r"\w+", text))) for text in inputs]
        expected = sum(1 / count for count in named) / len(named)
    assert read(name)["chance"] == round(expected, 4)


@pytest.mark.parametrize("name", NAMES)
def test_instructions(name):
    owner = read(name).get("instructions", name)
    assert owner == name.replace("_5", "_3")
    instructions = read(f"{owner}.instructions")
    for kind, count, fewest, most in (("short", 40, 1, 11), ("long", 20, 17, 36)):
        texts = instructions[kind]
        assert len(set(texts)) == len(texts) >= count
        assert all(fewest <= len(text.split()) <= most and "\n" not in text for text in texts)
        if name in LIST_TASKS:
            assert not re.search(r"\b(three|five|3|5)\b", " ".join(texts), re.IGNORECASE)


@pytest.mark.parametrize("name", WORD_RULES)
def test_word_rules(name):
    for word, answer in pairs(name):
        assert re.fullmatch("[A-Z]+" if name.startswith("lowercase") else "[a-z]+", word)
        assert answer == WORD_RULES[name](word)


@pytest.mark.parametrize(("name", "step"), SEQUENCE_STEPS.items())
def test_sequences(name, step):
    days = [day.lower() for day in calendar.day_name]
    months = [month.lower() for month in calendar.month_name[1:]]
    sequences = [
        NUMBERS.split(),
        ORDINALS.split(),
        days,
        months,
        list(string.ascii_lowercase),
        [str(number) for number in range(21)],
        [roman(number) for number in range(1, 21)],
    ]
    for item, answer in pairs(name):
        (sequence,) = [each for each in sequences if item.lower() in each]  # one reading only
        distance = sequence.index(answer.lower()) - sequence.index(item.lower())
        if sequence in (days, months):
            assert (distance - step) % len(sequence) == 0
        else:
            assert distance == step
        assert (answer.islower(), answer.isupper()) == (item.islower(), item.isupper())


@pytest.mark.parametrize(("name", "size"), LIST_TASKS.items())
def test_listed_words_have_distinct_initials(name, size):
    for text, answer in pairs(name):
        items = text.split(", ")
        assert len({item[0] for item in items}) == len(items) == size
        assert answer in items


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("stem", CATEGORIES)
def test_categories(stem, size):
    targets, others = (set(words(*names)) for names in CATEGORIES[stem])
    positions = Counter()
    for text, answer in pairs(f"{stem}_{size}"):
        items = text.split(", ")
        assert answer in targets
        assert set(items) - others == {answer}
        positions[items.index(answer)] += 1
    assert all(abs(positions[index] - 400 / size) < 1 for index in range(size))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("stem", SELECTIONS)
def test_selections(stem, size):
    for text, answer in pairs(f"{stem}_{size}"):
        assert SELECTIONS[stem](text.split(", "), answer), text


@pytest.mark.parametrize("kind", ENTITIES)
def test_extraction(kind):
    asked = set(words(f"{kind}s"))
    others = set(words(*(f"{other}s" for other in ENTITIES if other != kind)))
    with_distractor = 0
    for sentence, answer in pairs(f"extract_{kind}"):
        tokens = re.findall(r"\w+", sentence)
        assert [token for token in tokens if token in asked] == [answer]
        with_distractor += not others.isdisjoint(tokens)
    assert with_distractor > 300
