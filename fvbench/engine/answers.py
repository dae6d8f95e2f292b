"""Whether steered generation writes an answer: its first token, and only then the others."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fvbench.engine.interventions import Intervention
from fvbench.engine.job import Job, Output, read_greedy
from fvbench.ids import Ids

Execute = Callable[[Job], Output]
Tokens = list[list[list[int]]]
"""[prompts][interventions][steps]"""


def generated(
    execute: Execute,
    prompts: Sequence[Ids],
    answered: Sequence[Ids],
    interventions: Sequence[Intervention],
    kept: int,
) -> tuple[Tokens, Tensor]:
    """The tokens and the clean norms. `answered` is each prompt followed by its answer.

    Prompts go in groups whose keys and values, at most `kept`, last from one job to the next.
    """
    again = any(len(whole) > len(prompt) for prompt, whole in zip(prompts, answered, strict=True))
    size = max(1, kept // max(map(len, answered)) if again and kept else len(prompts))
    tokens: Tokens = []
    norms = [torch.empty(0)]
    for group in (slice(start, start + size) for start in range(0, len(prompts), size)):
        unused = torch.zeros(len(prompts[group]), 1, dtype=torch.long)
        first = execute(Job(prompts[group], unused, interventions, read_greedy, True, again=again))
        tokens += _continued(execute, prompts[group], answered[group], interventions, first)
        norms.append(first.norms)
    return tokens, torch.cat(norms)


def _continued(
    execute: Execute,
    prompts: Sequence[Ids],
    answered: Sequence[Ids],
    interventions: Sequence[Intervention],
    first: Output,
) -> Tokens:
    picked = first.values[..., 1].long().numpy()
    tokens: Tokens = picked.tolist()
    answers = [whole[len(prompt) :] for prompt, whole in zip(prompts, answered, strict=True)]
    begun = picked[..., 0] == np.array([answer[0] if answer else -1 for answer in answers])[:, None]
    lengths = np.array([len(answer) for answer in answers]) * begun.any(1)
    for length in np.unique(lengths[lengths > 0]):
        group = np.flatnonzero(lengths == length)
        unused = torch.zeros(len(group), 1 + length, dtype=torch.long)
        sequences, needed = [answered[i] for i in group.tolist()], begun[group]
        job = Job(sequences, unused, interventions, read_greedy, needed=needed)
        later = execute(job).values[:, :, 1:, 1].long().tolist()
        for row, column in np.argwhere(needed):
            tokens[group[row]][column] += later[row][column]
    return tokens
