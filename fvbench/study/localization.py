"""One model's sets of heads, chosen over all of the suite's tasks."""

from collections.abc import Callable
from functools import cache

from fvbench.errors import LeftOut
from fvbench.hashing import seeded
from fvbench.method import heads
from fvbench.method.heads import EffectMap, Effects
from fvbench.method.variants import Part
from fvbench.results.records import Head, HeadMap
from fvbench.study.stages import Source, Stages

LEAST_OVER = ("demo", "instruction")
"""The least important heads matter to neither of these."""


class Localization:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._design = stages, stages.design
        self._suite = stages.design.suite
        self._count = self._suite.sizes.heads
        self._candidates = cache(self._find_candidates)
        self._map = cache(self._effect_map)

    def heads(self, part: Part, count: int) -> list[Head]:
        match part.which:
            case "top" if part.heads in self._design.top_heads:
                return self._design.top_heads[part.heads][:count]
            case "top":
                return heads.largest(self._map(part.heads), count)
            case "bottom":
                return heads.largest(-self._map(part.heads), count)
            case "least":
                return heads.least_important(self._maps_for_least(part.heads), count)
        facts = self._stages.facts()
        every = [(layer, head) for layer in range(facts.layers) for head in range(facts.heads)]
        return seeded(self._suite.seed, "random heads").sample(every, min(count, len(every)))

    def patched(self, source: Source) -> Effects:
        """The source's effects, exact at least for the heads that could be top or bottom."""
        return self._stages.patched(source, self._candidates(source.presentation))

    def record(self, presentation: str) -> HeadMap:
        top = self.heads(Part(presentation, presentation), self._count)
        if presentation in self._design.top_heads:
            return HeadMap(search="file", top=top)
        by_task = self._by_task(presentation, self.patched)
        return HeadMap(
            search="exact" if all(e.exact for task in by_task for e in task) else "screened",
            top=top,
            bottom=self.heads(Part(presentation, presentation, "bottom"), self._count),
            effects=self._map(presentation).tolist(),
            split_half_shared=heads.split_half_shared(by_task, self._count),
        )

    def _find_candidates(self, presentation: str) -> list[Head]:
        estimates = heads.suite_map(self._by_task(presentation, self._stages.effects))
        return heads.candidates(estimates, self._count)

    def _effect_map(self, presentation: str) -> EffectMap:
        if presentation in self._design.top_heads:
            raise LeftOut(f"the file of {presentation} top heads does not rank the other heads")
        return heads.suite_map(self._by_task(presentation, self.patched))

    def _maps_for_least(self, presentation: str) -> list[EffectMap]:
        """A model that follows no instruction has least important heads all the same."""
        maps = [self._map(presentation)]
        for other in LEAST_OVER:
            if other != presentation and other in self._design.presentations:
                try:
                    maps.append(self._map(other))
                except LeftOut:
                    if other in self._design.top_heads:  # its heads matter, but were not measured
                        raise
        return maps

    def _by_task(
        self, presentation: str, stage: Callable[[Source], Effects]
    ) -> list[list[Effects]]:
        found: dict[str, list[Effects]] = {}
        reasons: list[str] = []
        for task in self._design.tasks:
            for source in self._stages.sources(task, [presentation]):
                try:
                    effects = stage(source)
                    found.setdefault(task, []).append(effects)
                except LeftOut as reason:
                    reasons.append(f"{task}: {reason}")
        if not found:
            raise LeftOut(f"no {presentation} heads, as every task was left out ({reasons[0]})")
        return list(found.values())
