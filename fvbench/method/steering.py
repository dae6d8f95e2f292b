"""What a model writes under each of many edits, scored."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fvbench.method.presentations import Presentation, Trial
from fvbench.method.scoring import Scorer

if TYPE_CHECKING:
    from fvbench.engine.engine import Engine

Vector = NDArray[np.float32]


class Edit(NamedTuple):
    vectors: Mapping[int, Vector]
    """By layer; none for the unsteered model."""
    every_token: bool = True


class Steered(NamedTuple):
    """Each is [items, edits], for the best of an item's right answers."""

    first: NDArray[np.bool_]
    whole: NDArray[np.bool_]
    first_probability: NDArray[np.float32]
    probability: NDArray[np.float32]
    """Of the whole answer, where generation begins with it; else zero."""
    residual_norms: NDArray[np.float32]
    """[layers]: the mean norm of the unsteered block outputs."""


def steered(
    engine: "Engine", scorer: Scorer, trials: Sequence[Trial], edits: Sequence[Edit]
) -> Steered:
    alternatives = [scorer.alternatives(trial) for trial in trials]
    prompts = scorer.prompts(Presentation(), [trial for each in alternatives for trial in each])
    found = engine.greedy(
        [prompt.ids for prompt in prompts],
        [edit.vectors for edit in edits],
        [prompt.answer for prompt in prompts],
        [edit.every_token for edit in edits],
    )
    outcomes = [
        [scorer.outcome(prompt, written) for written in row]
        for prompt, row in zip(prompts, found.tokens, strict=True)
    ]
    right = np.array(outcomes, bool).reshape(len(prompts), len(edits), 2)
    starts = np.cumsum([0, *map(len, alternatives)])[:-1]
    return Steered(
        first=np.logical_or.reduceat(right[..., 0], starts),
        whole=np.logical_or.reduceat(right[..., 1], starts),
        first_probability=np.maximum.reduceat(found.first_probability.numpy(), starts),
        probability=np.maximum.reduceat(found.probability.numpy(), starts),
        residual_norms=found.residual_norms.numpy()[starts].mean(0),
    )
