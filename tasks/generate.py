"""Generate the rule-based tasks from the model-written lists in ``words/``.

Usage: ``python tasks/generate.py [OUT_DIR]``. Each task is seeded from its name, so the output
is the same on every run and adding a task leaves the others alone.
"""

import argparse
import json
import random
import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
N_PAIRS = 400
SIZES = (3, 5)
ORIGIN = "generated from model-written word lists"
CONCEPTS = ("adjectives", "verbs", "abstract_nouns")
VOCABULARY = (*CONCEPTS, "animals", "colors", "fruits", "objects")
ENTITY_KINDS = ("person", "place", "organization")
ROMAN = "I II III IV V VI VII VIII IX X XI XII XIII XIV XV XVI XVII XVIII XIX XX"
LETTER_OR_NUMERAL = frozenset("IVXLCDMivx")

Pair = tuple[str, str]


@dataclass(frozen=True)
class Task:
    name: str
    description: str
    pairs: list[Pair]
    size: int | None = None  # how many words an input lists, if the answer is one of them
    chance: float | None = None  # if a guess can do better than the commonest answer
    leakproof: bool = False


def load(*names: str) -> list[str]:
    paths = [HERE / "words" / f"{name}.txt" for name in names]
    return [line for path in paths for line in path.read_text(encoding="utf-8").splitlines()]


def shuffled(items: Sequence[str], rng: random.Random) -> list[str]:
    # Python promises a stable stream across versions for random(), but not for shuffle().
    return sorted(items, key=lambda _: rng.random())


def pick(items: Sequence[str], rng: random.Random) -> str:
    return items[int(rng.random() * len(items))]


def with_new_initial(pool: Sequence[str], taken: Sequence[str], rng: random.Random) -> str:
    """Draw a word whose initial is not taken, so a first token tells the candidates apart."""
    initials = {word[0].lower() for word in taken}
    return pick([word for word in pool if word[0].lower() not in initials], rng)


def extend(words: list[str], pool: Sequence[str], size: int, rng: random.Random) -> list[str]:
    words = list(words)
    while len(words) < size:
        words.append(with_new_initial(pool, words, rng))
    return words


def word_task(name: str, description: str, pool: list[str], rule: Callable[[str], str]) -> Task:
    words = shuffled(pool, random.Random(name))[:N_PAIRS]
    return Task(name, description, [(word, rule(word)) for word in words])


def word_tasks() -> Iterator[Task]:
    words = load(*VOCABULARY)
    upper = [word.upper() for word in words]
    yield word_task("capitalize", "Capitalize a lowercase word.", words, str.capitalize)
    for position, index in (("first", 0), ("second", 1), ("last", -1)):
        name = f"capitalize_{position}_letter"
        description = f"Give the {position} letter of a lowercase word as a capital."
        yield word_task(name, description, words, other_case_letter(index))
    for position, index in (("first", 0), ("last", -1)):
        name = f"lowercase_{position}_letter"
        description = f"Give the {position} letter of an uppercase word in lowercase."
        yield word_task(name, description, upper, other_case_letter(index))
    yield word_task(
        "next_capital_letter",
        "Give the capital letter that follows a word's first letter in the alphabet.",
        [word for word in words if word[0] != "z"],
        lambda word: chr(ord(word[0]) + 1).upper(),
    )
    yield word_task(
        "word_length",
        "Give the number of letters in a word as a digit.",
        [word for word in words if len(word) < 10],
        lambda word: str(len(word)),
    )


def other_case_letter(index: int) -> Callable[[str], str]:
    return lambda word: word[index].swapcase()


def sequences() -> Iterator[list[str]]:
    """Sequences stop at twenty: "twenty-one" would share its first token with its neighbors."""
    yield [str(number) for number in range(21)]
    yield list(string.ascii_lowercase)
    yield list(string.ascii_uppercase)
    yield ROMAN.split()
    weekdays, months = load("weekdays"), load("months")
    cycles = (weekdays + weekdays[:1], months + months[:1])
    for items in (load("numbers"), load("ordinals"), *cycles):
        for case in (str.lower, str.capitalize, str.upper):
            yield [case(item) for item in items]


def sequence_task(name: str, relation: str, step: int) -> Task:
    neighbor = {
        items[index]: items[index + step]
        for items in sequences()
        for index in range(len(items))
        if 0 <= index + step < len(items) and items[index] not in LETTER_OR_NUMERAL
    }
    inputs = shuffled(list(neighbor), random.Random(name))
    description = f"Give the item that comes {relation} the input in a familiar sequence."
    return Task(name, description, [(item, neighbor[item]) for item in inputs], leakproof=True)


def category_task(stem: str, what: str, targets: list[str], others: list[str], size: int) -> Task:
    name = f"{stem}_{size}"
    rng = random.Random(name)
    pairs: dict[str, str] = {}
    while len(pairs) < N_PAIRS:
        answer, *words = extend([pick(targets, rng)], others, size, rng)
        words.insert(len(pairs) % size, answer)  # every position is right equally often
        pairs[", ".join(words)] = answer
    inputs = shuffled(list(pairs), rng)
    description = f"Pick the one {what} in a list of {size} words."
    return Task(name, description, [(text, pairs[text]) for text in inputs], size)


def selection_task(stem: str, what: str, rule: Callable[[list[str]], str], size: int) -> Task:
    name = f"{stem}_{size}"
    rng = random.Random(name)
    pool = load(*VOCABULARY)
    pairs: dict[str, str] = {}
    while len(pairs) < N_PAIRS:
        words = extend([], pool, size, rng)
        pairs[", ".join(words)] = rule(words)
    return Task(name, f"Pick the {what} word in a list of {size} words.", list(pairs.items()), size)


def list_tasks(size: int) -> Iterator[Task]:
    for stem, what, targets, others in (
        ("adjective_v_verb", "adjective among verbs", ("adjectives",), ("verbs",)),
        ("verb_v_adjective", "verb among adjectives", ("verbs",), ("adjectives",)),
        ("animal_v_object", "animal among objects", ("animals",), ("objects",)),
        ("color_v_animal", "color among animals", ("colors",), ("animals",)),
        ("fruit_v_animal", "fruit among animals", ("fruits",), ("animals",)),
        ("concept_v_object", "abstract concept among concrete objects", CONCEPTS, ("objects",)),
        ("object_v_concept", "concrete object among abstract concepts", ("objects",), CONCEPTS),
    ):
        yield category_task(stem, what, load(*targets), load(*others), size)
    yield selection_task("alphabetically_first", "alphabetically first", min, size)
    yield selection_task("alphabetically_last", "alphabetically last", max, size)
    yield selection_task("choose_first_of", "first", lambda words: words[0], size)
    yield selection_task("choose_middle_of", "middle", lambda words: words[size // 2], size)
    yield selection_task("choose_last_of", "last", lambda words: words[-1], size)


def extraction_task(kind: str) -> Task:
    name = f"extract_{kind}"
    rng = random.Random(name)
    templates = [line for line in load("sentences") if f"{{{kind}}}" in line]
    pools = {each: load(f"{each}s") for each in ENTITY_KINDS}
    pairs: dict[str, str] = {}
    named: dict[str, int] = {}
    while len(pairs) < N_PAIRS:
        entities: dict[str, str] = {}
        for each, pool in pools.items():
            entities[each] = with_new_initial(pool, list(entities.values()), rng)
        template = pick(templates, rng)
        sentence = template.format_map(entities)
        pairs[sentence], named[sentence] = entities[kind], template.count("{")
    description = f"Give the name of the {kind} mentioned in a sentence."
    any_entity = sum(1 / count for count in named.values()) / len(named)
    return Task(name, description, list(pairs.items()), chance=any_entity)


def all_tasks() -> Iterator[Task]:
    yield from word_tasks()
    yield sequence_task("next_item", "after", 1)
    yield sequence_task("prev_item", "before", -1)
    for size in SIZES:
        yield from list_tasks(size)
    for kind in ENTITY_KINDS:
        yield extraction_task(kind)


def chance(task: Task) -> float:
    if task.chance is not None:
        return round(task.chance, 4)
    if task.size is not None:
        return round(1 / task.size, 4)
    counts = Counter(output for _, output in task.pairs)
    return round(max(counts.values()) / len(task.pairs), 4)


def render(task: Task) -> str:
    """Format a task as JSON with one pair a line."""
    header = {"description": task.description, "origin": ORIGIN, "chance": chance(task)}
    if task.size is not None and task.size != SIZES[0]:
        header["instructions"] = f"{task.name.rpartition('_')[0]}_{SIZES[0]}"
    if task.leakproof:
        header["leakproof"] = True
    fields = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in header.items())
    pairs = ",\n".join(
        "    " + json.dumps({"input": text, "output": output}, ensure_ascii=False)
        for text, output in task.pairs
    )
    return f'{{\n{fields}  "pairs": [\n{pairs}\n  ]\n}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate the rule-based tasks.")
    parser.add_argument("out_dir", nargs="?", type=Path, default=HERE, help="default: %(default)s")
    out_dir: Path = parser.parse_args().out_dir
    out_dir.mkdir(parents=True, exist_ok=True)
    for task in all_tasks():
        (out_dir / f"{task.name}.json").write_bytes(render(task).encode("utf-8"))


if __name__ == "__main__":
    main()
