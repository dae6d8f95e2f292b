"""Outcomes on the test items: all variants of a task in one pass per setting."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fvbench.method.items import Items, in_setting
from fvbench.method.placements import Recipe, Steerer, Vector
from fvbench.method.presentations import Presentation
from fvbench.method.tuning import Choice, tune
from fvbench.prompts import Prompt, Tokenizer
from fvbench.results.records import Measurement
from fvbench.store import Stored
from fvbench.suite import LayerRule, Setting, Suite
from fvbench.tasks.task import Pair

if TYPE_CHECKING:
    from fvbench.engine.engine import Engine


class Measured(Stored):
    measurements: list[Measurement]
    vector: np.ndarray
    """What the `third` rule adds."""


class _Outcome(NamedTuple):
    first: str
    whole: str | None
    norm_ratio: float


def bits(outcomes: Iterable[object]) -> str:
    return "".join("1" if outcome else "0" for outcome in outcomes)


@dataclass(frozen=True)
class Evaluation:
    engine: "Engine"
    tokenizer: Tokenizer
    items: Items
    suite: Suite

    def measure(self, recipes: Sequence[Recipe]) -> list[Measured]:
        steerers = [Steerer(self.engine, recipe, self.suite.sizes) for recipe in recipes]
        tuned = self._tuned(steerers)
        rows: dict[Steerer, list[Measurement]] = {steerer: [] for steerer in steerers}
        for setting in self.suite.settings:
            plan = [
                (s, rule, tuned[setting][s] if rule == "tuned" else Choice(s.at_third(), []))
                for s in steerers
                for rule in self._rules(s)
            ]
            edits = [steerer.edit(choice.placement) for steerer, _, choice in plan]
            clean, *outcomes = self._outcomes(setting, [{}, *edits])
            for (steerer, rule, choice), outcome in zip(plan, outcomes, strict=True):
                rows[steerer].append(_row(setting, rule, steerer.recipe, choice, outcome, clean))
        return [
            Measured(measurements=found, vector=next(iter(s.edit(s.at_third()).values())))
            for s, found in rows.items()
        ]

    def _rules(self, steerer: Steerer) -> list[LayerRule]:
        return ["tuned"] if steerer.recipe.variant.tuned else self.suite.layer_rules

    def _tuned(self, steerers: Sequence[Steerer]) -> dict[Setting, dict[Steerer, Choice]]:
        """A setting that is not swept takes over the zero-shot choices."""
        tuning = [steerer for steerer in steerers if "tuned" in self._rules(steerer)]

        @cache
        def swept(setting: Setting) -> dict[Steerer, Choice]:
            prompts = self._prompts(setting, self.items.tuning)
            return dict(zip(tuning, tune(self.engine, tuning, prompts), strict=True))

        return {
            setting: swept(setting)
            if setting == "zero-shot" or setting in self.suite.sizes.swept_settings
            else {s: choice._replace(sweep=[]) for s, choice in swept("zero-shot").items()}
            for setting in self.suite.settings
        }

    def _prompts(self, setting: Setting, queries: Sequence[Pair]) -> list[Prompt]:
        shots, seed = self.suite.sizes.shots, self.suite.seed
        trials = in_setting(setting, queries, self.items.extraction, shots, seed)
        return Presentation().prompts(trials, self.tokenizer)

    def _outcomes(self, setting: Setting, edits: Sequence[Mapping[int, Vector]]) -> list[_Outcome]:
        prompts = self._prompts(setting, self.items.test)
        whole = setting in self.suite.sizes.whole_answer_settings
        fed = [prompt.answer if whole else [] for prompt in prompts]
        # Tuning often lands on an edit that another variant or layer rule makes too.
        keys = [tuple((layer, v.tobytes()) for layer, v in edit.items()) for edit in edits]
        distinct = dict(zip(keys, edits, strict=True))
        place = {key: index for index, key in enumerate(distinct)}
        picked, *_, norms = self.engine.greedy([p.ids for p in prompts], [*distinct.values()], fed)
        residual = norms.mean(0).numpy()
        outcomes = []
        for key, edit in zip(keys, edits, strict=True):
            runs = [(p, tokens[place[key]]) for p, tokens in zip(prompts, picked, strict=True)]
            first = bits(tokens[0] == prompt.target for prompt, tokens in runs)
            complete = bits(self._is_whole(*run) for run in runs) if whole else None
            added = np.linalg.norm(sum(edit.values()))
            ratio = float(added / residual[list(edit)].mean()) if edit else 0.0
            outcomes.append(_Outcome(first, complete, ratio))
        return outcomes

    def _is_whole(self, prompt: Prompt, generated: list[int]) -> bool:
        """Generation gives the answer's tokens, and does not go on into a longer word."""
        if generated[:-1] != prompt.answer:
            return False
        answer = self.tokenizer.decode(prompt.answer)
        return not self.tokenizer.decode(generated)[len(answer) :][:1].isalnum()


def _row(
    setting: Setting,
    rule: LayerRule,
    recipe: Recipe,
    choice: Choice,
    own: _Outcome,
    clean: _Outcome,
) -> Measurement:
    return Measurement(
        setting=setting,
        layer_rule=rule,
        length=recipe.length,
        layers=list(dict.fromkeys(choice.placement.layers)),
        head_count=choice.placement.head_count,
        scale=choice.placement.scale,
        norm_ratio=own.norm_ratio,
        steered=own.first,
        unsteered=clean.first,
        whole_steered=own.whole,
        whole_unsteered=clean.whole,
        sweep=choice.sweep,
    )
