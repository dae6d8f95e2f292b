import pytest

from fvbench.tasks.kinship import Kinship, Traits, kinship
from fvbench.tasks.library import Library
from fvbench.tasks.task import Pair

LIBRARY = Library()
BY_THEIR_PAIRS = [
    ("present-past", "singular-plural", Kinship.RELATED),
    ("park-country", "landmark-country", Kinship.RELATED),
    ("next_item", "prev_item", Kinship.RELATED),
    ("choose_first_of_3", "extract_person", Kinship.RELATED),
    ("antonym", "antonym", Kinship.SAME),
    ("antonym", "present-past", Kinship.UNRELATED),
    ("country-capital", "country-currency", Kinship.UNRELATED),
]
BY_THEIR_NAMES = [
    ("english-french", "english-german", Kinship.RELATED),
    ("choose_last_of_3", "choose_last_of_5", Kinship.SAME),
]


@pytest.mark.parametrize(("one", "other", "expected"), BY_THEIR_PAIRS + BY_THEIR_NAMES)
def test_bundled_tasks(one, other, expected):
    first, second = (Traits(name, LIBRARY.load(name).pairs) for name in (one, other))
    assert kinship(first, second) == kinship(second, first) == expected


@pytest.mark.parametrize(("one", "other", "expected"), BY_THEIR_PAIRS)
def test_a_users_names_change_nothing(one, other, expected):
    first, second = LIBRARY.load(one).pairs, LIBRARY.load(other).pairs
    assert kinship(Traits("my_a", first), Traits("my_b", second)) == expected


def test_a_task_and_its_reverse_are_related():
    pairs = LIBRARY.load("country-capital").pairs
    reverse = [Pair(answer, text) for text, answer in pairs]
    assert kinship(Traits("a", pairs), Traits("b", reverse)) == Kinship.RELATED
