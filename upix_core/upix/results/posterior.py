"""Summaries of named variables, for one SLP and for a weighted mixture of them."""

from __future__ import annotations

import difflib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from upix.sampling.draws import Draws
from upix.weights import resample_systematic

# The number of elements in a temporary array that stays in the processor's cache.
_BLOCK_SIZE = 2**18


class Weighted(NamedTuple):
    """A weighted sample: values of one shape along the first axis, and their weights."""

    values: np.ndarray
    weights: np.ndarray

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "U"

    def thinned(self, max_count: int) -> Weighted:
        """Return at most `max_count` draws of the same total weight, by systematic resampling."""
        if len(self.weights) <= max_count or not self.weights.any():
            return Weighted(self.values[:max_count], self.weights[:max_count])
        indices = resample_systematic(self.weights, max_count, np.random.default_rng(0))
        return Weighted(self.values[indices], np.full(max_count, self.weights.sum() / max_count))

    def mean(self) -> Any:
        return _compute_weighted_sum(self.values.astype(float, copy=False), self.weights)

    def sd(self) -> Any:
        mean, blocks = self.mean(), _slice_blocks(len(self.values), self.values[0].size)
        return np.sqrt(
            sum(
                _compute_weighted_sum((self.values[x] - mean) ** 2, self.weights[x]) for x in blocks
            )
        )

    def quantile(self, q: Any) -> Any:
        """Invert each element's weighted cdf, as `np.quantile` does but several times faster."""
        levels, (count, *shape) = np.asarray(q, float), self.values.shape
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be between 0 and 1, not {q!r}")
        values = self.values.astype(int) if self.values.dtype == bool else self.values
        values = values.reshape(count, -1).T
        weights = np.broadcast_to(self.weights.reshape(count, -1).T, values.shape)
        quantiles = np.empty((levels.size, len(values)), values.dtype)
        for block in _slice_blocks(len(values), count):
            for index, row in enumerate(np.ascontiguousarray(values[block]), block.start):
                order = row.argsort()
                cdf = weights[index][order].cumsum()
                # The minimum, at q = 0, is of the draws with positive weight.
                ranks = np.searchsorted(cdf / cdf[-1], levels.ravel().clip(math.ulp(0)))
                quantiles[:, index] = row[order[-1 if np.isnan(row[order[-1]]) else ranks]]
        return quantiles.reshape((*levels.shape, *shape))[()]


class Summaries:
    """Summaries of a variable, conditional on its existence."""

    def by_shape(self, name: str) -> list[Weighted]:
        """Return the draws of `name`, grouped by shape. The weights of all groups sum to one."""
        raise NotImplementedError

    def draws(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of `name`, draws first, and weights that sum to one where it exists."""
        groups = self.by_shape(name)
        if len(shapes := {group.values.shape[1:] for group in groups}) > 1:
            raise ValueError(
                f"{name!r} has different shapes in different SLPs ({sorted(shapes)[:4]}). "
                f"Ask per SLP: result.slps[i].draws({name!r})."
            )
        values, weights = zip(*groups, strict=True)
        return _concatenate(values), _concatenate(weights)

    def mean(self, name: str) -> Any:
        """Return the elementwise mean of `name`."""
        return self.elementwise(name).mean()

    def sd(self, name: str) -> Any:
        """Return the elementwise standard deviation of `name`."""
        return self.elementwise(name).sd()

    def quantile(self, name: str, q: Any) -> Any:
        """Return the elementwise quantile `q` of `name`: the least x with P(X ≤ x) ≥ `q`."""
        return self.elementwise(name).quantile(q)

    def pmf(self, name: str) -> dict[Any, float]:
        """Return the probability of each value of `name`. The values of an array are tuples."""
        totals: dict[Any, float] = {}
        for values, weights in self._get_pmf_groups(name):
            axis = 0 if values.ndim > 1 else None
            distinct, inverse = np.unique(values, axis=axis, return_inverse=True)
            masses = np.bincount(inverse.ravel(), weights).tolist()
            totals |= zip(map(_make_hashable, distinct.tolist()), masses, strict=True)
        return totals

    def elementwise(self, name: str) -> Weighted:
        """Return a weighted sample of each element's marginal, exact where the method was exact.

        The weights may then have the shape of the values.
        """
        sample = Weighted(*self.draws(name))
        if sample.is_text:
            raise TypeError(f"{name!r} is not a number. Ask for its pmf({name!r}).")
        fractions = self._get_posteriors(name)
        if not any(name in draws.elements for draws, _ in fractions):
            return sample
        values, weights = [], []
        for draws, fraction in fractions:
            support, probs = draws.elements.get(name) or draws.of(name)
            values.append(support)
            weights.append(fraction * np.broadcast_to(probs.T, support.T.shape).T)
        return Weighted(_concatenate(values), _concatenate(weights))

    def _get_pmf_groups(self, name: str) -> list[Weighted]:
        return self.by_shape(name)

    def _get_posteriors(self, name: str) -> list[tuple[Draws, float]]:
        """Return the draws of each SLP that has `name`, with its normalized weight."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False, eq=False)
class Component(Summaries):
    """A mixture component: the draws of one SLP, and its weight."""

    label: str
    path: tuple[int, ...]
    weight: float
    weight_se: float
    posterior: Draws

    @property
    def names(self) -> list[str]:
        """The names that have draws."""
        return list(self.posterior.values)

    def by_shape(self, name: str) -> list[Weighted]:
        if name not in self.posterior.values:
            raise make_name_error(name, self.names)
        return [Weighted(*self.posterior.of(name))]

    def _get_all_names(self) -> Iterable[str]:
        return self.posterior.values

    def _get_posteriors(self, name: str) -> list[tuple[Draws, float]]:
        return [(self.posterior, 1.0)]

    def __repr__(self) -> str:
        weight = f"{self.weight:.4g} ± {self.weight_se:.2g}"
        return f"{type(self).__name__}({self.label!r}, weight={weight})"


@dataclass(frozen=True, repr=False, eq=False)
class Mixture[C: Component](Summaries):
    """Draws from several SLPs. A name is that of a site or a `deterministic`, or "return"."""

    #: In descending order of weight. The weights sum to one.
    slps: tuple[C, ...]

    @property
    def names(self) -> list[str]:
        """The names that have draws in any SLP."""
        return list(self._holders)

    def holders(self, name: str) -> list[C]:
        """Return the SLPs that have draws of `name`, in descending order of weight."""
        if name not in self._holders:
            raise make_name_error(name, self.names)
        return self._holders[name]

    def exists(self, name: str) -> float:
        """Return the probability that a run defines `name`."""
        return min(1.0, self._probs.get(name, 0.0))

    def by_shape(self, name: str, among: Sequence[C] | None = None) -> list[Weighted]:
        holders = self.holders(name) if among is None else among
        groups = defaultdict(list)
        for slp, fraction in zip(holders, self._get_weights(holders).tolist(), strict=True):
            values, weights = slp.posterior.of(name)
            groups[values.dtype.kind == "U", values.shape[1:]].append((values, weights, fraction))
        return [_merge_samples(*zip(*groups[key], strict=True)) for key in sorted(groups)]

    def compute_inclusion(self, names: str | Sequence[str]) -> dict[str, float]:
        """Return the probability that each scalar, or element of a vector, exists and is not 0.

        In a name, `*` matches any text.
        """
        patterns = [names] if isinstance(names, str) else names
        probs: dict[str, float] = {}
        for name in (x for pattern in patterns for x in self._match_names(pattern)):
            groups = self.by_shape(name)
            if any(group.is_text or group.values.ndim > 2 for group in groups):
                raise ValueError(f"{name!r} must be a numeric scalar or vector.")
            groups = [self.elementwise(name)] if len(groups) == 1 else groups
            for values, weights in groups:
                masses = self.exists(name) * _compute_weighted_sum(1.0 * (values != 0), weights)
                for index, mass in np.ndenumerate(masses):
                    label = name + (str(list(index)) if index else "")
                    probs[label] = probs.get(label, 0.0) + float(mass)
        return probs

    def _match_names(self, pattern: str) -> list[str]:
        """Return the names that match, with numbers in numerical order."""
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))))
        if not (names := list(filter(expression.fullmatch, self.names))):
            raise make_name_error(pattern, self.names)
        return sorted(names, key=lambda name: list(map(int, re.findall("[0-9]+", name))))

    def _sort_for_display(self, name: str) -> tuple[Self, str | None]:
        """Return a copy with exchangeable components sorted, and their key if `name` is of one."""
        return self, None

    @cached_property
    def _holders(self) -> dict[str, list[C]]:
        holders = defaultdict(list)
        for slp in self.slps:
            for name in slp.posterior.values:
                holders[name].append(slp)
        return dict(holders)

    @cached_property
    def _probs(self) -> dict[str, float]:
        probs: defaultdict[str, float] = defaultdict(float)
        for slp in self.slps:
            for name in slp._get_all_names():
                probs[name] += slp.weight
        return dict(probs)

    def _get_pmf_groups(self, name: str) -> list[Weighted]:
        """A scalar that each SLP fixes gets the SLPs' weights exactly, whatever their draws."""
        holders, constants = self.holders(name), []
        for slp in holders:
            values, _ = slp.posterior.of(name)
            if values.ndim > 1 or values.dtype.kind == "U" or (values != values[0]).any():
                return self.by_shape(name)
            constants.append(values[0])
        return [Weighted(np.array(constants), self._get_weights(holders))]

    def _get_posteriors(self, name: str) -> list[tuple[Draws, float]]:
        holders = self.holders(name)
        return list(zip((s.posterior for s in holders), self._get_weights(holders), strict=True))

    def _get_weights(self, slps: Sequence[C]) -> np.ndarray:
        weights = np.array([slp.weight for slp in slps])
        return weights / weights.sum()


def is_constant(draws: np.ndarray) -> bool:
    """Return whether `draws` is one value that is broadcast over several draws."""
    return len(draws) > 1 and not draws.strides[0]


def make_name_error(name: str, names: Iterable[str]) -> KeyError:
    return KeyError(f"There are no draws of {name!r}. {suggest_name(name, names)}")


def suggest_name(name: str, names: Iterable[str]) -> str:
    known = list(names)
    nearest = difflib.get_close_matches(str(name), known, 1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known[:20])}."


def _slice_blocks(row_count: int, row_size: int) -> list[slice]:
    step = max(1, _BLOCK_SIZE // max(1, row_size))
    return [slice(start, start + step) for start in range(0, row_count, step)]


def _compute_weighted_sum(values: np.ndarray, weights: np.ndarray) -> Any:
    """Sum over the first axis, with one weight per draw or one per element of each draw."""
    total = np.tensordot(weights, values, 1) if weights.ndim == 1 else (weights * values).sum(0)
    return total[()]


def _merge_samples(
    values: Sequence[np.ndarray], weights: Sequence[np.ndarray], fractions: Sequence[float]
) -> Weighted:
    scales = np.repeat(fractions, list(map(len, weights)))
    return Weighted(_concatenate(values), _concatenate(weights) * scales)


def _concatenate(parts: Sequence[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _make_hashable(value: Any) -> Any:
    return tuple(map(_make_hashable, value)) if isinstance(value, list) else value
