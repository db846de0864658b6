"""The estimates of the opened SLPs, and the weights and errors that follow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from upix.plugins.protocols import Estimate, Method
from upix.sampling.draws import Draws
from upix.slp.slp import SLP
from upix.slp.tree import Path
from upix.weights import log_sum


@dataclass(frozen=True)
class Remainder:
    """A search's estimate of the SLPs that it has not opened."""

    #: Their evidence, less what `multiplicities` stand for.
    log_evidence: float = -math.inf
    #: The log of the standard error of all unopened evidence.
    log_error: float = -math.inf
    prior_mass: float = 0.0
    #: Opened SLPs that were drawn at random from the remainder, and how many each stands for.
    multiplicities: Mapping[Path, float] = field(default_factory=dict)
    #: Whether the remainder is small enough, or represented well enough, for the tolerance.
    settled: bool = True
    #: The part of each multiplicity that is the SLP itself and those known to be equivalent to it.
    copies: Mapping[Path, float] = field(default_factory=dict)
    #: Whether `log_evidence` rests on opened neighbours, and so holds only once the search is over.
    is_extrapolated: bool = False

    @property
    def is_unknown(self) -> bool:
        """Whether the remainder may matter, and has no estimate at all."""
        return not self.settled and self.log_evidence == self.log_error == -math.inf


@dataclass(frozen=True)
class Entry:
    """One opened SLP, with its method's state after `visits` visits."""

    slp: SLP
    method: Method
    state: Any
    estimate: Estimate
    visits: int

    @property
    def log_evidence(self) -> float:
        """log Z; zero for the only SLP of a model whose Z was not needed."""
        return self.estimate.log_evidence or 0.0

    def draws(self) -> Draws:
        """Return the method's draws for this state."""
        return self.method.draws(self.slp, self.state)


class Standings:
    """The current estimates of all opened SLPs. The arrays are in the order of `entries`.

    SLP k has the weight mₖ Zₖ / Σⱼ mⱼ Zⱼ, with the `multiplicities` m of the `remainder`, one by
    default. The total evidence is that denominator plus the evidence of the remainder.
    """

    def __init__(self, entries: Sequence[Entry], remainder: Remainder | None = None) -> None:
        self.entries, self.remainder = list(entries), remainder or Remainder()
        self._index = {entry.slp.path: index for index, entry in enumerate(entries)}
        estimates = [entry.estimate for entry in entries]
        counts = np.array([self.remainder.multiplicities.get(path, 1.0) for path in self._index])
        log_totals = np.array([entry.log_evidence for entry in entries]) + np.log(counts)
        self._log_opened = float(log_sum(log_totals))
        self.log_evidence = float(np.logaddexp(self._log_opened, self.remainder.log_evidence))

        #: Each SLP's fraction of the opened evidence.
        self.weights = self._compute_fractions(log_totals)
        self.provisional = np.array([e.log_upper_bound is not None for e in estimates], bool)
        bounds = [-math.inf if e.log_upper_bound is None else e.log_upper_bound for e in estimates]
        #: For provisional SLPs, the most that their weight could be.
        self.upper_weights = np.minimum(
            self._compute_fractions(np.array(bounds) + np.log(counts)), 1.0
        )
        self.log_errors = np.array([e.log_evidence_se for e in estimates], float)
        # Estimates from a format 1 checkpoint may have a part of their error in common.
        common = np.array([e.diagnostics.get("shared_log_evidence_se", 0.0) for e in estimates])
        own_errors = np.sqrt(np.maximum(self.log_errors**2 - common**2, 0.0))
        #: Each SLP's part in the variance of log Z from that common error.
        self.common_variances = self.weights * common * (self.weights @ common)
        #: The standard error of each Z, as a fraction of the opened evidence, less the common one.
        self.errors = np.maximum(self.weights * np.minimum(own_errors, 3.0), self.upper_weights / 4)
        self.sizes = np.array([e.effective_size for e in estimates], float)
        self.remainder_error = float(self._compute_fractions(np.array(self.remainder.log_error)))
        copies = np.array([self.remainder.copies.get(path, 1.0) for path in self._index])
        represented_weight = max(0.0, float(self.weights @ (1 - copies / counts)))
        opened = math.exp(self._log_opened - self.log_evidence) if self.has_evidence else 0.0
        #: The estimated posterior probability of the SLPs that were never opened.
        self.unexplored = 1 - opened * (1 - represented_weight)

    def _compute_fractions(self, log_values: np.ndarray) -> np.ndarray:
        if not self.has_evidence:
            return np.zeros(log_values.shape)
        return np.exp(np.minimum(log_values - self._log_opened, 50.0))

    @property
    def has_evidence(self) -> bool:
        """Whether any opened SLP has a positive Z."""
        return self._log_opened > -math.inf

    @property
    def log_evidence_se(self) -> float:
        """The standard error of `log_evidence`, by the delta method."""
        variances = self.errors**2 + self.common_variances
        return math.sqrt(variances.sum() + self.remainder_error**2)

    @property
    def weight_errors(self) -> np.ndarray:
        """The standard error of each weight, by the delta method."""
        total = self.errors @ self.errors + self.remainder_error**2
        others = np.maximum(total - self.errors**2, 0.0)
        return np.sqrt(((1 - self.weights) * self.errors) ** 2 + self.weights**2 * others)

    @property
    def draw_variances(self) -> np.ndarray:
        """Each SLP's weight² / ESS. They sum to one over the ESS of all draws."""
        return self.weights**2 / np.maximum(self.sizes, 1.0)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __contains__(self, path: object) -> bool:
        return path in self._index

    def __getitem__(self, path: Path) -> Entry:
        return self.entries[self._index[path]]

    def weight(self, path: Path) -> float:
        """Return the weight of the SLP at `path`."""
        return float(self.weights[self._index[path]])
