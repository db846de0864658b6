"""The log Z that UPIX 0.1.0 derived from jumps between SLPs, and left out of its checkpoints.

Its states hold, for each move and chain, a histogram of the log acceptance ratios. Bennett's (1976)
estimator turns those of a pair of SLPs into a ratio of evidences, and weighted least squares joins
the ratios with the direct estimates. The field names and constants are those of that release.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special
from scipy.sparse.csgraph import connected_components

from upix.api import Estimate, Path, normalised
from upix_methods.format_1 import JUMP_STATE, has_ordered_chains

_INITIALIZATION_BIAS, _MIN_SIZE_PER_CHAIN, _MIN_ACCEPTED, _MAX_Z_SCORE = 0.22, 1.5, 5.0, 3.5


class _Observation(NamedTuple):
    """An estimate of Σ sign × log Z over `signs`, with independent error terms by their source."""

    value: float
    signs: dict[Path, int]
    errors: dict[Any, np.ndarray]

    @property
    def standard_error(self) -> float:
        return max(float(np.linalg.norm(np.hstack(list(self.errors.values())))), 1e-4)


def link_estimates(
    states: Mapping[Path, Any], estimates: Mapping[Path, Estimate]
) -> dict[Path, Estimate]:
    """Return new estimates for the SLPs whose log Z the jumps have measured."""
    states = {k: x for k, x in states.items() if getattr(x, "class_name_", "") == JUMP_STATE}
    observations = [*_list_ratios(states), *_list_own_evidences(states)]
    paths = list(dict.fromkeys(path for x in observations for path in x.signs))
    if not paths or any(x.log_evidence is None for x in estimates.values()):
        return {}
    observations += [
        _Observation(x.log_evidence or 0.0, {path: 1}, {(path, 0): np.array([x.log_evidence_se])})
        for path in paths
        if (x := estimates[path]).log_upper_bound is None
    ]
    design = np.array([[x.signs.get(path, 0) for path in paths] for x in observations], float)
    # A connected set of SLPs with no reliable log Z rests on the stored one of its first SLP.
    _, groups = connected_components(design.T @ design != 0, directed=False)
    is_anchored = np.isin(groups, groups[design[design.sum(axis=1) == 1].argmax(axis=1)])
    for index in np.unique(groups, return_index=True)[1]:
        if not is_anchored[index]:
            stored, path = estimates[paths[index]], paths[index]
            errors = {(path, 0): np.array([max(stored.log_evidence_se, 1.0)])}
            observations.append(_Observation(stored.log_evidence or 0.0, {path: 1}, errors))
            design = np.vstack([design, np.arange(len(paths)) == index])
    values, loadings = _solve(observations, design)

    others = [x.log_evidence for path, x in estimates.items() if path not in paths]
    weights = normalised(np.append(values, np.array(others, float)))[: len(paths)]
    # An error that nearly all of the evidence has in common does not affect the weights.
    common = loadings @ weights * (weights.sum() > 0.99)
    shared_error = float(np.linalg.norm(common))
    errors = np.hypot(np.linalg.norm(loadings - common[:, None], axis=0), shared_error)
    linked = {}
    for path, value, error, is_known in zip(paths, values, errors, is_anchored, strict=True):
        is_reliable = estimates[path].log_upper_bound is None or _has_mixed(states[path])
        linked[path] = replace(
            estimates[path],
            log_evidence=float(value),
            log_evidence_se=float(error),
            log_upper_bound=None if is_known and is_reliable else float(value + 0.5 + 2 * error),
            diagnostics={**estimates[path].diagnostics, "shared_log_evidence_se": shared_error},
        )
    return linked


def _solve(observations: Sequence[_Observation], design: np.ndarray) -> tuple[Any, Any]:
    """Return each log Z, and how each independent error term (a row) moves each (a column)."""
    observed, scales = np.array([(x.value, x.standard_error) for x in observations]).T
    gains = np.linalg.pinv(design / scales[:, None]).T / scales[:, None]
    by_source: dict[Any, np.ndarray] = {}
    for observation, gain in zip(observations, gains, strict=True):
        for source, terms in observation.errors.items():
            by_source[source] = by_source.get(source, 0.0) + np.outer(terms, gain)
    values, leverages = observed @ gains, (design * gains).sum(axis=1)
    # Observations that disagree have a bias that their errors lack.
    scores = np.abs(observed - design @ values) / scales / np.sqrt(np.maximum(1 - leverages, 1e-6))
    return values, np.vstack(list(by_source.values())) * max(1.0, scores.max() / _MAX_Z_SCORE)


def _list_own_evidences(states: Mapping[Path, Any]) -> Iterator[_Observation]:
    """From the jumps between an SLP and a mixture that was fitted to its draws."""
    for path, state in states.items():
        if state.population and (evidence := state.population.evidence):
            errors = _add_bias(np.hstack(evidence.errors), state)
            yield _Observation(evidence.value, {path: 1}, {(path, errors.size): errors})


def _list_ratios(states: Mapping[Path, Any]) -> Iterator[_Observation]:
    states = {path: x for path, x in states.items() if x.population}
    tallies: dict[tuple[Any, Path, Path], Any] = {}
    for path, state in states.items():
        tallies |= {(move, other, path): x for (move, other), x in state.arrivals.items()}
        tallies |= {(move, path, other): x for (move, other), x in state.departures.items()}
    for path, state in states.items():
        tallies |= {(move, path, other): x for (move, other), x in state.population.tallies.items()}
    by_ends = defaultdict(list)
    for (move, start, end), forward in tallies.items():
        backward = tallies.get((move, end, start))
        is_usable = backward and forward.centres.size and backward.centres.size
        if start < end and is_usable and start in states and end in states:
            by_ends[start, end].append((forward, backward))
    for ends, pairs in by_ends.items():
        if ratio := _estimate_ratio(pairs):
            sides = [_add_bias(x, states[path]) for path, x in zip(ends, ratio[1:], strict=True)]
            errors = {(path, x.size): x for path, x in zip(ends, sides, strict=True)}
            yield _Observation(ratio[0], {ends[0]: -1, ends[1]: 1}, errors)


def _estimate_ratio(pairs: Sequence[tuple[Any, Any]]) -> tuple[float, Any, Any] | None:
    """Return the log ratio at which both directions accept equally, and each chain's error term."""
    tries = np.array([1 / (1 / forward.tries + 1 / backward.tries) for forward, backward in pairs])

    def count_accepted(side: int, log_ratio: float) -> np.ndarray:
        tallies = [pair[side] for pair in pairs]
        return tries @ [x.sums @ special.expit(x.centres - log_ratio) / x.tries for x in tallies]

    def compute_imbalance(log_ratio: float) -> float:
        totals = count_accepted(0, log_ratio).mean(), count_accepted(1, -log_ratio).mean()
        return math.log(totals[0] + 1e-300) - math.log(totals[1] + 1e-300)

    extremes = [x for first, second in pairs for x in (first.centres[-1], -second.centres[-1])]
    low, high = min(extremes) - 80, max(extremes) + 80
    if not compute_imbalance(low) > 0 > compute_imbalance(high):
        return None
    value = optimize.brentq(compute_imbalance, low, high)
    sides = count_accepted(0, value), count_accepted(1, -value)
    if sides[0].sum() <= _MIN_ACCEPTED or any(x.sum() ** 2 <= _MIN_ACCEPTED * x @ x for x in sides):
        return None
    forward, backward = ((x / x.mean() - 1) / math.sqrt(x.size * (x.size - 1)) for x in sides)
    return value, forward, -backward


def _get_size_per_chain(state: Any) -> float:
    return state.population.size / len(state.population.particles.position)


def _has_mixed(state: Any) -> bool:
    return not has_ordered_chains(state) and _get_size_per_chain(state) >= _MIN_SIZE_PER_CHAIN


def _add_bias(errors: np.ndarray, state: Any) -> np.ndarray:
    """Scale up the chains' `errors` for their initialization bias, unless they started exactly."""
    if state.direct and state.direct.log_upper_bound is None:
        return errors
    bias = _INITIALIZATION_BIAS / max(_get_size_per_chain(state), 1.0) ** (
        1.5 if state.components else 1.0
    )
    return errors * np.hypot(1.0, bias / (np.linalg.norm(errors) + 1e-12))
