"""When a reply is right: by its whole answer, and by its first token as in the papers.

A first token says nothing if many items with other answers begin with it, as with the 1 of years.
Nor does a shared one without a whole letter or digit, such as the bracket of `(A)` to `(D)` or the
first byte of a Chinese character. The next token then counts with it, and so on. The tokens that
it takes are the answer's *opening*.
"""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from fvbench.filters.base import Filter
from fvbench.method.presentations import Presentation, Trial
from fvbench.prompts import Prompt, Tokenizer
from fvbench.store import Stored
from fvbench.tasks.task import Answers, Pair

_SHARE_OF_RIVALS = 0.05
"""An opening may be shared with this share of a task's items. Capitals that begin with a B are."""
_END = -1
_PAIRS_AT_ONCE = 1024

Tokens = tuple[int, ...]


class AnswerKey(Stored):
    """What one tokenizer makes of a task's answers."""

    telling: dict[str, int] = {}
    """The length of each opening that is longer than one token. The answer's end counts as one."""
    longer: dict[str, list[int]] = {}
    """The tokens with which an answer would go on into another of the task's."""
    chance: float = 0
    """The first-token accuracy of the best constant reply."""
    copyable: float = 0
    """The first-token accuracy of repeating a test item's input."""


class Outcome(NamedTuple):
    first: bool
    whole: bool


class Scorer:
    """Scores one model's replies on one task."""

    def __init__(self, tokenizer: Tokenizer, answers: Answers, key: AnswerKey) -> None:
        self.tokenizer, self._answers, self._key = tokenizer, answers, key
        self._ends_word = cache(self._next_ends_word)

    def alternatives(self, trial: Trial) -> list[Trial]:
        """The trial with each right answer to its query."""
        text = trial.query.input
        return [trial._replace(query=Pair(text, answer)) for answer in self._answers[text]]

    def prompts(self, presentation: Presentation, trials: Sequence[Trial]) -> list[Prompt]:
        answers, key = [trial.query.output for trial in trials], self._key
        return [
            prompt._replace(telling=key.telling.get(text, 1), longer=(*key.longer.get(text, ()),))
            for prompt, text in zip(
                presentation.prompts(trials, self.tokenizer), answers, strict=True
            )
        ]

    def outcome(self, prompt: Prompt, written: list[int]) -> Outcome:
        """`written` is the greedy token after the prompt, and after each token of the answer."""
        if written[0] != prompt.target:
            return Outcome(first=False, whole=False)
        whole = (
            written[:-1] == prompt.answer
            and written[-1] not in prompt.longer
            and self._ends_word((*prompt.answer,), written[-1])
        )
        needs_end = prompt.telling > len(prompt.answer)
        return Outcome(whole if needs_end else written[: prompt.telling] == prompt.opening, whole)

    def _next_ends_word(self, answer: Tokens, token: int) -> bool:
        decode = self.tokenizer.decode
        after = decode([*answer, token])[len(decode(answer)) :][:1]
        # A vowel sign is a mark, and part of a character decodes as the replacement character.
        return not after or not (after == "\ufffd" or unicodedata.category(after)[0] in "LMN")


def written_along(backend: Filter, prompts: Sequence[Prompt], whole: bool) -> list[list[int]]:
    """The greedy tokens along each answer's opening or, if `whole`, along all of it and after."""
    steps = [len(prompt.answer) + 1 if whole else prompt.telling for prompt in prompts]
    fed = [
        [(*prompt.ids, *prompt.answer[:step]) for step in range(count)]
        for prompt, count in zip(prompts, steps, strict=True)
    ]
    distinct = list(dict.fromkeys(itertools.chain(*fed)))
    picked = dict(zip(distinct, backend.greedy(distinct) if distinct else (), strict=True))
    return [[picked[ids] for ids in row] for row in fed]


def answer_key(tokenizer: Tokenizer, answers: Answers, test: Sequence[Pair]) -> AnswerKey:
    """Tokenizes every pair, so that one which cannot be scored is found before any work."""
    tokens = dict(_tokenized(tokenizer, answers))
    items = [{tokens[answer] for answer in right} for right in answers.values()]
    beginning = Counter(start for item in items for start in {s for a in item for s in _starts(a)})
    accepting = Counter(answer for item in items for answer in item)
    most = _SHARE_OF_RIVALS * len(items)

    def tells(start: Tokens, answer: Tokens) -> bool:
        rivals = beginning[start] - accepting[answer]
        return not rivals or (rivals <= most and any(map(str.isalnum, tokenizer.decode(start))))

    openings = {
        answer: next(s for s in _starts(answer) if tells(s, answer)) for answer in accepting
    }
    following = defaultdict(list)
    for start in beginning:
        if start[-1] != _END:
            following[start[:-1]].append(start[-1])
    credited = Counter(opening for item in items for opening in {openings[a] for a in item})
    constant = max(sum(credited[start] for start in _starts(answer)) for answer in accepting)
    copies = [_copy(tokenizer, item.input) for item in test]
    copied = [
        any(openings[tokens[answer]] in _starts(copy) for answer in answers[item.input])
        for item, copy in zip(test, copies, strict=True)
    ]
    return AnswerKey(
        telling={text: len(openings[ids]) for text, ids in tokens.items() if openings[ids][1:]},
        longer={text: sorted(following[ids]) for text, ids in tokens.items() if ids in following},
        chance=min(1, constant / len(items)),
        copyable=sum(copied) / len(test),
    )


def _tokenized(tokenizer: Tokenizer, answers: Answers) -> Iterator[tuple[str, Tokens]]:
    trials = (Trial(Pair(text, answer)) for text, right in answers.items() for answer in right)
    while batch := list(itertools.islice(trials, _PAIRS_AT_ONCE)):
        for trial, prompt in zip(batch, Presentation().prompts(batch, tokenizer), strict=True):
            yield trial.query.output, (*prompt.answer,)


def _starts(answer: Tokens) -> list[Tokens]:
    """From the first token to the whole answer with its end."""
    return [(*answer, _END)[:length] for length in range(1, len(answer) + 2)]


def _copy(tokenizer: Tokenizer, text: str) -> Tokens:
    (ids,) = tokenizer.pieces([f" {text}"])
    return tuple(itertools.dropwhile(lambda token: not tokenizer.decode([token]).strip(), ids))
