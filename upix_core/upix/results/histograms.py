"""Weighted histograms of numbers or text, on shared bins."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from upix.results.posterior import Weighted
from upix.results.tables import truncate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ENTRIES, _MAX_CATEGORIES, _MAX_COLOURS = 400_000, 20, 10
_TAIL_MASS = 0.004


def select_elements(groups: Sequence[Weighted], index: Any) -> list[Weighted]:
    """Return each group as draws × elements, thinned for plotting. `index` selects elements."""
    selected = []
    for values, weights in groups:
        if index is not None:
            try:
                values = values[(slice(None), *np.index_exp[index])]
            except IndexError:
                continue
        if size := math.prod(values.shape[1:]):
            values, weights = Weighted(values, weights).thinned(max(100, _MAX_ENTRIES // size))
            selected.append(Weighted(values.reshape(len(values), size), weights))
    return selected


@dataclass(frozen=True)
class Bins:
    """Bins of equal width. With `categories`, the values are text and bin i holds category i."""

    edges: np.ndarray
    discrete: bool = False
    categories: tuple[str, ...] = ()

    @staticmethod
    def fit(histograms: Sequence[Sequence[Weighted]], count: int) -> Bins:
        """Return about `count` bins that cover the bulk of each of `histograms`."""
        groups = [group for histogram in histograms for group in histogram]
        if any(group.is_text or group.values.dtype == bool for group in groups):
            masses: Counter[str] = Counter()
            for values, weights in map(_flatten, groups):
                texts, inverse = np.unique(values.astype(str), return_inverse=True)
                masses.update(dict(zip(texts.tolist(), np.bincount(inverse, weights), strict=True)))
            common = sorted(text for text, _ in masses.most_common(_MAX_CATEGORIES))
            return Bins(np.arange(len(common) + 1) - 0.5, True, tuple(common))
        ranges = [span for histogram in histograms if (span := _find_range(histogram))] or [(0, 0)]
        low, high = float(np.min(ranges)), float(np.max(ranges))
        if all((group.values == np.round(group.values)).all() for group in groups):
            width = max(1, math.ceil((high - low) / count))
            return Bins(low - 0.5 + width * np.arange((high - low) // width + 2), width == 1)
        if high - low <= 1e-12 * abs(high):
            low, high = low - max(0.5, abs(low) / 100), high + max(0.5, abs(high) / 100)
        return Bins(np.linspace(low, high, count + 1))

    def draw(self, axes: Axes, groups: Sequence[Weighted], colour: str | None = None) -> None:
        """Draw one histogram. Without `colour`, each element of a short array gets its own."""
        total = sum(group.weights.sum() * group.values.shape[1] for group in groups)
        if colour or len(groups) != 1 or groups[0].values.shape[1] > _MAX_COLOURS:
            layers = [sum(self._count(*_flatten(group)) for group in groups)] if groups else []
        else:
            layers = [self._count(column, groups[0].weights) for column in groups[0].values.T]
        widths = np.diff(self.edges)
        base = np.zeros(len(widths))
        for layer, masses in enumerate(layers):
            densities, fill = masses / widths / total, colour or f"C{layer}"
            if self.discrete:
                axes.bar(self.edges[1:] - 0.5, densities, 0.8, base, color=fill)
            else:
                axes.stairs(base + densities, self.edges, baseline=base, fill=True, color=fill)
            base = base + densities
        axes.set(xlim=self.edges[[0, -1]], ylim=(0, 1.05 * base.max() or 1))
        if self.categories:
            is_rotated = sum(map(len, self.categories)) > 50
            style: dict[str, Any] = {"rotation": 40, "ha": "right"} if is_rotated else {}
            texts = [truncate(text, 30) for text in self.categories]
            axes.set_xticks(range(len(texts)), texts, parse_math=False, **style)
        elif self.discrete:
            axes.locator_params("x", integer=True, min_n_ticks=1)

    def _count(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        if self.categories:
            texts = values.astype(str)
            return np.array([weights[texts == text].sum() for text in self.categories])
        span = self.edges[0], self.edges[-1]
        return np.histogram(values, len(self.edges) - 1, span, weights=weights)[0]


def _flatten(group: Weighted) -> Weighted:
    return Weighted(group.values.ravel(), np.repeat(group.weights, group.values.shape[1]))


def _find_range(groups: Sequence[Weighted]) -> tuple[float, float] | None:
    """Return a range that excludes far tails, extended to the extreme values if they are close."""
    if not groups:
        return None
    values, weights = map(np.concatenate, zip(*map(_flatten, groups), strict=True))
    is_valid = np.isfinite(values) & (weights > 0)
    if not is_valid.any():
        return None
    values = values[is_valid]
    low, high = Weighted(values, weights[is_valid]).quantile([_TAIL_MASS, 1 - _TAIL_MASS])
    margin = max((high - low) / 10, 1) if values.dtype.kind in "iu" else (high - low) / 10
    inliers = values[(values >= low - margin) & (values <= high + margin)]
    return inliers.min(), inliers.max()
