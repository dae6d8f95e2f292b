"""Step 6: a variant's vectors, and the places and strengths at which they can be added."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fvbench.method.means import Means
from fvbench.method.variants import Variant
from fvbench.results.records import Head
from fvbench.suite import Sizes

if TYPE_CHECKING:
    from fvbench.engine.engine import Engine

Vector = NDArray[np.float32]


class Ingredient(NamedTuple):
    means: Means
    heads: list[Head]
    """Best first, and as many as tuning may ask for."""


@dataclass(frozen=True)
class Recipe:
    """A variant made concrete for one task, instruction length and source model."""

    variant: Variant
    ingredients: tuple[Ingredient, ...]
    seed: int
    length: str


class Placement(NamedTuple):
    layers: tuple[int, ...]
    """One for each vector; none when every head is added at its own layer."""
    head_count: int
    scale: float


def third(layers: int) -> int:
    return round(layers / 3)


def swept_layers(layers: int, step: int) -> range:
    """Every `step`-th layer, the paper's among them."""
    return range(third(layers) % step, layers, step)


class Steerer:
    """Turns a recipe's placements into edits for one model."""

    def __init__(self, engine: "Engine", recipe: Recipe, sizes: Sizes) -> None:
        self._engine, self.recipe, self._sizes = engine, recipe, sizes
        self._contributions = cache(self._project)
        self._most_heads = min(len(ingredient.heads) for ingredient in recipe.ingredients)

    def at_third(self) -> Placement:
        return self._plain((third(self._engine.layers),) * len(self.recipe.ingredients))

    def candidates(self) -> list[Placement]:
        """What the `tuned` rule chooses from."""
        depth, parts = self._engine.layers, self.recipe.variant.parts
        layers = swept_layers(depth, self._sizes.layer_step)
        if self.recipe.variant.tuned:
            places = [(layer,) * len(parts) for layer in layers if 1 <= 4 * layer / depth <= 3]
            counts = sorted({min(count, self._most_heads) for count in self._sizes.tuned_heads})
            own_layers = [] if self.recipe.variant.reshape else [()]  # reshaping needs one vector
            grid = itertools.product(counts, self._sizes.tuned_scales, [*places, *own_layers])
            return [Placement(place, count, scale) for count, scale, place in grid]
        places = [(layer,) * len(parts) for layer in layers]
        if len(parts) == 2:
            middle = [layer for layer in layers if 1 <= 4 * layer / depth <= 2]
            pairs = itertools.combinations if parts[0] == parts[1] else itertools.permutations
            places += pairs(middle, 2)
        return [self._plain(place) for place in places]

    def edit(self, placement: Placement) -> dict[int, Vector]:
        if placement.layers:
            added = list(zip(placement.layers, self.vectors(placement.head_count), strict=True))
        else:
            added = [item for part in self._contributions(placement.head_count) for item in part]
        edit: dict[int, Vector] = {}
        for layer, vector in added:
            edit[layer] = edit.get(layer, 0) + np.float32(placement.scale) * vector
        return edit

    def vectors(self, head_count: int) -> list[Vector]:
        vectors = [_total([v for _, v in part]) for part in self._contributions(head_count)]
        match self.recipe.variant.reshape:
            case "random-direction":
                rng = np.random.default_rng(self.recipe.seed)
                noise = [rng.standard_normal(len(v), np.float32) for v in vectors]
                return [n * _ratio(v, n) for n, v in zip(noise, vectors, strict=True)]
            case "norm-of-first":
                return [vector * _ratio(vectors[0], _total(vectors)) for vector in vectors]
        return vectors

    def _plain(self, layers: tuple[int, ...]) -> Placement:
        count = min(self._sizes.heads, self._most_heads)
        return Placement(layers, count, self.recipe.variant.scale)

    def _project(self, head_count: int) -> list[list[tuple[int, Vector]]]:
        parts = [
            self._engine.contributions(means.values, heads[:head_count])
            for means, heads in self.recipe.ingredients
        ]
        return [[(layer, vector.numpy()) for layer, vector in part.items()] for part in parts]


def _total(vectors: Sequence[Vector]) -> Vector:
    return np.asarray(np.sum(vectors, axis=0))


def _ratio(wanted: Vector, actual: Vector) -> np.float32:
    return np.float32(np.linalg.norm(wanted) / (np.linalg.norm(actual) or 1))
