"""A catalogue of sources, matched across draws that have different numbers of components.

As in Roodaki, Bect and Fleury (2014), the draws are summarized by a model in which each source
occurs at most once, with its own probability, and other components are Poisson clutter. It is
fitted by classification EM, with robust estimates of location and scale.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

# SciPy imports a submodule on first use, which keeps `import upix` quick.
import scipy

from upix.results.posterior import Component, Weighted
from upix.results.summary import Summary
from upix.results.tables import Table, import_pandas, pluralize, to_precision
from upix.sampling.draws import Draws

if TYPE_CHECKING:
    from pandas import DataFrame

_MAX_ITERATIONS = 20
# Of the Student-t distribution of a source's position, and that distribution's upper quartile.
_DEGREES_OF_FREEDOM, _QUARTILE = 4, 0.7407


@dataclass(frozen=True, repr=False)
class Catalogue:
    """The sources in ascending order of position.

    A source's `weight` is the probability that it exists. Its `mean`, `sd`, `quantile` and `draws`
    are conditional on that.
    """

    sources: tuple[Component, ...]
    #: The expected number of components that belong to no source.
    unmatched_count: float

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Component:
        return self.sources[index]

    def to_dataframe(self) -> DataFrame:
        """Return a row for each source: `probability`, and the statistics of each attribute."""
        rows = [
            {"probability": source.weight, "probability se": source.weight_se}
            | {
                f"{name} {statistic}": value
                for name, column in _list_columns(source).items()
                for statistic, value in zip(
                    ("mean", "sd", "5%", "50%", "95%"),
                    (column.mean(), column.std(), *np.quantile(column, [0.05, 0.5, 0.95])),
                    strict=True,
                )
            }
            for source in self.sources
        ]
        return import_pandas().DataFrame(rows).rename_axis("source")

    def _summarize(self) -> Summary:
        columns = [_list_columns(source) for source in self.sources]
        rows = [
            [source.label, f"{source.weight:.3f}", *map(_format_interval, named.values())]
            for source, named in zip(self.sources, columns, strict=True)
        ]
        headline = (
            f"{pluralize(len(self), 'source')}, with medians and 90% intervals. On average "
            f"{self.unmatched_count:.2f} components belong to none."
        )
        tables = [Table(["source", "exists", *columns[0]], rows)] if rows else []
        return Summary([headline, *tables])

    def __repr__(self) -> str:
        return str(self._summarize())

    def _repr_html_(self) -> str:
        return self._summarize()._repr_html_()


def build_catalogue(
    attributes: Mapping[str, np.ndarray],
    key: str,
    counts: np.ndarray,
    min_probability: float,
    effective_size: float,
) -> Catalogue:
    """`attributes` has a row for each component of each draw in turn, `counts[i]` for draw i."""
    positions = attributes[key].reshape(counts.sum(), math.prod(attributes[key].shape[1:]))
    labels = _Matcher(positions, counts, min_probability).match() if counts.any() else counts[:0]
    members = [labels == label for label in range(labels.max(initial=-1) + 1)]
    sources = []
    for rank, mask in enumerate(sorted(members, key=lambda mask: np.median(positions[mask, 0]))):
        size = int(mask.sum())
        probability = size / len(counts)
        variance = probability * (1 - probability) * (1 / len(counts) + 1 / effective_size)
        draws = Draws({name: x[mask] for name, x in attributes.items()}, np.full(size, 1 / size))
        sources.append(Component(str(rank), (rank,), probability, math.sqrt(variance), draws))
    return Catalogue(tuple(sources), float((labels < 0).sum() / len(counts)))


class _Source(NamedTuple):
    location: np.ndarray
    scale: np.ndarray
    probability: float

    def compute_log_odds(self, points: np.ndarray) -> np.ndarray:
        """Return the log of p f(x) / (1 − p), for probability p and density f."""
        nu, z = _DEGREES_OF_FREEDOM, (points - self.location) / self.scale
        log_norm = np.log(self.scale * math.sqrt(nu) * scipy.special.beta(0.5, nu / 2))
        log_density = (-(nu + 1) / 2 * np.log1p(z**2 / nu) - log_norm).sum(1)
        return scipy.special.logit(self.probability) + log_density


class _Matcher:
    """Labels each component with its source, or with −1. Positions are scaled to the unit cube."""

    def __init__(self, positions: np.ndarray, counts: np.ndarray, min_probability: float) -> None:
        ranges = np.ptp(positions, axis=0).astype(float)
        ranges[ranges == 0] = 1.0
        self._points = (positions - positions.min(0)) / ranges
        self._min_scale = 1e-9 if positions.dtype.kind == "f" else 0.5 / ranges
        self._counts, self._ends = counts, np.cumsum(counts)
        self._min_size = max(2, math.ceil(min_probability * len(counts)))
        # The Bayesian information criterion's penalty for one source.
        self._penalty = (0.5 + positions.shape[1]) * math.log(len(counts))

    def match(self) -> np.ndarray:
        """Return the better fit from draws with a low and with the median number of components."""
        counts = np.quantile(self._counts[self._counts > 0], [0.1, 0.5], method="inverted_cdf")
        fits = (self._add_sources(self._create_initial_sources(x)) for x in np.unique(counts))
        return max(fits, key=self._compute_score)

    def _add_sources(self, sources: list[_Source]) -> np.ndarray:
        labels = self._run_em(sources)
        while seed := self._find_cluster(self._points[labels < 0]):
            candidate = self._run_em([*self._fit_sources(labels), seed])
            if self._compute_score(candidate) <= self._compute_score(labels) + 1:
                break
            labels = candidate
        return labels

    def _create_initial_sources(self, count: int) -> list[_Source]:
        """Return a source around each component of the first draw that has `count` of them."""
        counts = self._counts[self._counts > 0]
        end = self._ends[np.flatnonzero(self._counts == count)[0]]
        pivots, size = self._points[end - count : end], max(2, len(counts) // 2)
        _, neighbours = scipy.spatial.KDTree(self._points).query(pivots, size)
        sources = (self._fit_source(self._points[x[x < len(self._points)]]) for x in neighbours)
        return [x._replace(probability=0.9 * len(counts) / len(self._counts)) for x in sources]

    def _fit_source(self, points: np.ndarray) -> _Source:
        low, median, high = np.quantile(points, [0.25, 0.5, 0.75], axis=0)
        scale = np.maximum((high - low) / (2 * _QUARTILE), self._min_scale)
        return _Source(median, scale, min(len(points), len(self._counts)) / (len(self._counts) + 1))

    def _fit_sources(self, labels: np.ndarray) -> list[_Source]:
        return [self._fit_source(self._points[labels == x]) for x in range(labels.max() + 1)]

    def _run_em(self, sources: list[_Source]) -> np.ndarray:
        labels = np.full(len(self._points), -1)
        clutter_count = len(labels) - len(self._counts) * sum(x.probability for x in sources)
        for _ in range(_MAX_ITERATIONS):
            previous, labels = labels, self._prune(self._assign(sources, clutter_count))
            if (labels != previous).mean() < 1e-3:
                break
            sources, clutter_count = self._fit_sources(labels), (labels < 0).sum()
        return labels

    def _assign(self, sources: list[_Source], clutter_count: float) -> np.ndarray:
        """Return the most probable labels, with each source at most once in a draw."""
        labels = np.full(len(self._points), -1)
        if not sources:
            return labels
        log_odds = np.column_stack([source.compute_log_odds(self._points) for source in sources])
        gains = np.maximum(log_odds - math.log(max(clutter_count, 1) / len(self._counts)), 0.0)
        for start, end in zip(self._ends - self._counts, self._ends, strict=True):
            rows, columns = scipy.optimize.linear_sum_assignment(gains[start:end], maximize=True)
            labels[start + rows] = columns
        return np.where(gains[np.arange(len(labels)), labels] > 0, labels, -1)

    def _prune(self, labels: np.ndarray) -> np.ndarray:
        """Turn each source that is too rare, or that fits no better than clutter, into clutter."""
        for label in range(labels.max(), -1, -1):
            is_member, clutter_count = labels == label, int((labels < 0).sum())
            size = int(is_member.sum())
            loss = self._score_clutter(clutter_count + size) - self._score_clutter(clutter_count)
            # Clutter spans only the observed range, which a sole source may fill by itself.
            if size < self._min_size or (
                labels.max() > 0 and self._score_source(self._points[is_member]) < loss
            ):
                labels = np.where(is_member, -1, labels - (labels > label))
        return labels

    def _score_source(self, points: np.ndarray) -> float:
        source = self._fit_source(points)
        log_absent = len(self._counts) * math.log1p(-source.probability)
        return source.compute_log_odds(points).sum() + log_absent - self._penalty

    def _score_clutter(self, count: int) -> float:
        return scipy.special.xlogy(count, count / len(self._counts)) - count

    def _compute_score(self, labels: np.ndarray) -> float:
        """Return the penalized complete-data log likelihood."""
        scores = (self._score_source(self._points[labels == x]) for x in range(labels.max() + 1))
        return sum(scores) + self._score_clutter(int((labels < 0).sum()))

    def _find_cluster(self, points: np.ndarray) -> _Source | None:
        """Return a source at the densest ball of `points` that holds the least size of a source."""
        if len(points) < self._min_size:
            return None
        centres = points[:: 1 + len(points) // 1000]
        distances, neighbours = scipy.spatial.KDTree(points).query(centres, self._min_size)
        return self._fit_source(points[neighbours[distances[:, -1].argmin()]])


def _list_columns(source: Component) -> dict[str, np.ndarray]:
    """Return each element of the numeric attributes that are scalars or short arrays."""
    return {
        name + (str(list(index)).replace(" ", "") if index else ""): x[:, *index].astype(float)
        for name, x in source.posterior.values.items()
        if x.dtype.kind != "U" and x[0].size <= 4
        for index in np.ndindex(x.shape[1:])
    }


def _format_interval(column: np.ndarray) -> str:
    low, median, high = Weighted(column, np.ones(len(column))).quantile([0.05, 0.5, 0.95])
    return "{} [{}, {}]".format(*(to_precision(x, 2 * (high - low)) for x in (median, low, high)))
