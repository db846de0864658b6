"""The evidence of a class of SLPs that jumps connect: Z = Z_s / P(s), for one SLP s in it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from upix.api import SLP, Estimate, Method, Request, log_sum, normalised
from upix_jumps.involutive.history import History
from upix_mcmc import Diagnostics

# The most effort that one visit of the direct method is asked for, in a `Meter`'s units.
_MAX_VISIT_EFFORT = 1e9
# The variance of log Z that stands for an error which cannot be trusted.
_UNRELIABLE_VARIANCE = 1.0
# A class whose weight is below this fraction of the tolerance need not have converged.
NEGLIGIBLE_FRACTION = 0.1
# Up to this dimension, a pilot for log Z is cheap enough to run unasked.
_MAX_PILOT_DIMENSION = 16


class Anchor(NamedTuple):
    """An SLP whose Z is estimated directly, with the direct method's state."""

    state: Any
    estimate: Estimate
    visit_count: int


class ClassEvidence(NamedTuple):
    """`log_evidence` is an upper bound unless `is_reliable`."""

    log_evidence: float
    direct_variance: float
    occupancy_variance: float
    is_reliable: bool

    @property
    def variance(self) -> float:
        return self.direct_variance + self.occupancy_variance


class SLPClass(NamedTuple):
    """The draws of the chains in one class of SLPs, and their diagnostics."""

    label: int
    window: History
    diagnostics: Diagnostics


class ClassEstimator:
    """Estimates the evidences of classes with `direct`, and updates `anchors` in place."""

    def __init__(
        self, direct: Method, slps: Mapping[int, SLP], anchors: dict[int, Anchor], request: Request
    ) -> None:
        self._direct, self._slps, self._anchors, self._request = direct, slps, anchors, request

    def weight_classes(self, classes: Sequence[SLPClass]) -> tuple[list[ClassEvidence], np.ndarray]:
        """Return the classes' evidences and weights, after a visit to each anchor that needs it."""
        evidences = [self._estimate_evidence(x, refines=False) for x in classes]
        weights, tolerance = _compute_weights(evidences), self._request.tolerance
        for index, (evidence, weight) in enumerate(zip(evidences, weights, strict=True)):
            # The direct estimates get half the variance allowed for a weight, or for log Z.
            sensitivity = weight * max(1 - weight, 1 / 5) / tolerance
            if (
                sensitivity**2 * evidence.direct_variance * 2 * len(classes) > 1
                if evidence.is_reliable
                else weight >= NEGLIGIBLE_FRACTION * tolerance
            ):
                evidences[index] = self._estimate_evidence(classes[index], refines=True)
        return evidences, _compute_weights(evidences)

    def _estimate_evidence(self, slp_class: SLPClass, refines: bool) -> ClassEvidence:
        anchors, slp_indexes = self._anchors, slp_class.window.slp_index
        index = _choose_anchor(slp_indexes, anchors)
        if refines or index not in anchors:
            arguments = self._slps[index], anchors.get(index), self._request
            anchors[index] = _advance_anchor(self._direct, *arguments)
        frequency = float(np.mean(slp_indexes == index))
        effective_size = slp_class.diagnostics.effective_size
        return _compute_class_evidence(anchors[index].estimate, frequency, effective_size)

    def run_cheap_pilot(self, slp_class: SLPClass) -> list[ClassEvidence]:
        """Return the evidence if one cheap visit gives it within the tolerance, or else none."""
        slp = self._slps[_choose_anchor(slp_class.window.slp_index, self._anchors)]
        if slp.space.dimension > _MAX_PILOT_DIMENSION:
            return []
        evidence = self._estimate_evidence(slp_class, refines=False)
        is_precise = evidence.variance <= (5 * self._request.tolerance) ** 2
        return [evidence] if evidence.is_reliable and is_precise else []


def _compute_weights(evidences: Sequence[ClassEvidence]) -> np.ndarray:
    """An infinite upper bound on log Z counts as the largest finite number."""
    return normalised(np.nan_to_num([evidence.log_evidence for evidence in evidences]))


def combine_evidences(
    evidences: Sequence[ClassEvidence], weights: np.ndarray
) -> tuple[float | None, float]:
    """Return the model's log Z and its standard error, or None and zero with no `evidences`."""
    if not evidences:
        return None, 0.0
    variance = weights**2 @ np.array([evidence.variance for evidence in evidences])
    return float(log_sum(np.array([x.log_evidence for x in evidences]))), math.sqrt(variance)


def _choose_anchor(slp_indexes: np.ndarray, anchors: Mapping[int, Anchor]) -> int:
    """Return the most frequent of `slp_indexes`, counting those in `anchors` twice."""
    indexes, counts = np.unique(slp_indexes, return_counts=True)
    return int(indexes[np.argmax(counts * (1 + np.isin(indexes, list(anchors))))])


def _advance_anchor(direct: Method, slp: SLP, anchor: Anchor | None, request: Request) -> Anchor:
    """Return `anchor` after a visit of `direct` that doubles its effort, or after a pilot."""
    effort = min(anchor.estimate.effort, _MAX_VISIT_EFFORT) if anchor else 0.0
    visit_count = anchor.visit_count if anchor else 0
    direct_request = replace(
        request,
        entropy=(*request.entropy, slp.digest, visit_count),
        effort=effort,
        expected_remaining_cost=effort,
        needs_evidence=True,
        kernel=None,
        choose_kernel=None,
        needs_slp_estimates=True,
        context=None,
    )
    state, estimate = direct.advance(slp, anchor.state if anchor else None, direct_request)
    if estimate.log_evidence is None:
        raise ValueError(f"direct must estimate log Z, but {direct!r} gives none for {slp}.")
    return Anchor(state, estimate, visit_count + 1)


def _compute_class_evidence(
    estimate: Estimate, frequency: float, effective_size: float
) -> ClassEvidence:
    """Return the evidence of a class, in which the SLP of `estimate` has the share `frequency`."""
    is_reliable = estimate.log_upper_bound is None
    log_evidence: Any = estimate.log_evidence if is_reliable else estimate.log_upper_bound
    return ClassEvidence(
        log_evidence - math.log(frequency),
        estimate.log_evidence_se**2 if is_reliable else _UNRELIABLE_VARIANCE,
        (1 - frequency) / (frequency * effective_size),
        is_reliable,
    )
