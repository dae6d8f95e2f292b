"""Step 1: the best instructions, and prompts on which the model succeeds."""

import itertools
import math
from collections.abc import Iterator, Sequence

from fvbench.errors import LeftOut
from fvbench.filters.base import Filter
from fvbench.hashing import seeded
from fvbench.method.items import draw
from fvbench.method.presentations import Presentation, Trial
from fvbench.method.selection import Cell, Table, exact_best, successive_halving
from fvbench.prompts import Tokenizer, stands_in
from fvbench.store import Stored
from fvbench.suite import Sizes, limit
from fvbench.tasks.task import LENGTHS, Pair

_TRIALS_AT_ONCE = 8192
_SPARE_SHARE = 0.05
"""Extra successes, in case the model that gives the means disagrees with the filter on some."""


class Successes(Stored):
    trials: list[Trial]
    accuracy: float
    instructions: dict[str, float]
    """The best instructions with their accuracies, best first."""


class Judge:
    """Says which trials the model gets right, asking the filter about each only once."""

    def __init__(self, presentation: Presentation, tokenizer: Tokenizer, backend: Filter) -> None:
        self.presentation, self.tokenizer, self._backend = presentation, tokenizer, backend
        self._known: dict[Trial, bool] = {}

    def __call__(self, trials: Sequence[Trial]) -> list[bool]:
        new = [trial for trial in dict.fromkeys(trials) if trial not in self._known]
        self._known |= dict.fromkeys(new, False)
        fair = [trial for trial in new if not stands_in(trial.query.output, trial.instruction)]
        for start in range(0, len(fair), _TRIALS_AT_ONCE):
            chunk = fair[start : start + _TRIALS_AT_ONCE]
            prompts = self.presentation.prompts(chunk, self.tokenizer)
            picked = self._backend.greedy([prompt.ids for prompt in prompts])
            for trial, prompt, token in zip(chunk, prompts, picked, strict=True):
                self._known[trial] = token == prompt.target
        return [self._known[trial] for trial in trials]


def fitting(texts: Sequence[str], length: str, tokenizer: Tokenizer) -> list[str]:
    """The distinct instructions that are within the length's number of tokens."""
    texts = list(dict.fromkeys(texts))
    pieces = zip(texts, tokenizer.pieces(texts), strict=True)
    if kept := [text for text, ids in pieces if len(ids) <= LENGTHS[length]]:
        return kept
    raise LeftOut(f"none of its {len(texts)} instructions has at most {LENGTHS[length]} tokens")


def best_instructions(
    judge: Judge, texts: Sequence[str], items: Sequence[Pair], sizes: Sizes
) -> dict[str, float]:
    def score(cells: Sequence[Cell]) -> list[bool]:
        return judge([Trial(items[item], texts[text]) for text, item in cells])

    table = Table(len(texts), len(items), score)
    if sizes.selection == "exact":
        best = exact_best(table, sizes.instructions)
    else:
        best = successive_halving(table, sizes.instructions, sizes.halving_start)
    return {texts[index]: table.mean(index) for index in best}


def find_successes(
    judge: Judge, texts: Sequence[str], pool: Sequence[Pair], chance: float, sizes: Sizes, seed: int
) -> Successes:
    """`texts` are the candidate instructions, if the presentation shows any."""
    queries = pool[: limit(sizes.selection_items)] if texts else pool
    instructions = best_instructions(judge, texts, queries, sizes) if texts else {}
    shown = list(instructions) or [""]
    if judge.presentation.demonstrated:
        groups = _with_demonstrations(shown, pool, sizes, seed)
        most = math.ceil(sizes.max_draws / len(shown))
    else:
        groups = ([Trial(query, text) for text in shown] for query in queries)
        most = len(queries)
    per_success = len(shown) if sizes.common_items else 1
    needed = sizes.min_successes * per_success
    trials, outcomes = _gather(judge, groups, most, len(shown), needed, sizes)
    accuracy = sum(outcomes) / len(outcomes)
    if sizes.selection == "exact" and texts and not judge.presentation.demonstrated:
        accuracy = sum(instructions.values()) / len(instructions)  # known on every item
    if accuracy <= chance:
        raise LeftOut(
            f"accuracy {accuracy:.3f} on training items is not above chance, {chance:.3f}"
        )
    if len(trials) < needed:
        what = "items that all instructions get right" if per_success > 1 else "successful prompts"
        raise LeftOut(
            f"{len(trials) // per_success} {what} in {len(outcomes)} prompts tried "
            f"(accuracy {accuracy:.3f}); {sizes.min_successes} are needed"
        )
    return Successes(trials=trials, accuracy=accuracy, instructions=instructions)


def _with_demonstrations(
    shown: Sequence[str], pool: Sequence[Pair], sizes: Sizes, seed: int
) -> Iterator[list[Trial]]:
    rng = seeded(seed, "extraction")
    for query in itertools.cycle(pool):
        yield [Trial(query, text, draw(pool, query, sizes.shots, rng)) for text in shown]


def _gather(
    judge: Judge, groups: Iterator[list[Trial]], most: int, size: int, needed: int, sizes: Sizes
) -> tuple[list[Trial], list[bool]]:
    """Judge up to `most` groups, each one query under every instruction, until enough succeed."""
    wanted = math.ceil(max(sizes.mean_prompts, needed) * (1 + _SPARE_SHARE))
    successes: list[Trial] = []
    outcomes: list[bool] = []
    while len(successes) < wanted and (left := most - len(outcomes) // size):
        rate = (len(successes) + 1) / (len(outcomes) + 1)
        count = math.ceil(min((wanted - len(successes)) / rate, 2 * wanted) / size)
        batch = list(itertools.islice(groups, min(count, left)))
        judge([trial for group in batch for trial in group])
        for group in batch:
            right = judge(group)
            outcomes += right
            if all(right) or not sizes.common_items:
                successes += itertools.compress(group, right)
    return successes, outcomes
