"""What the ladders have recorded, and the estimates and errors that follow from it.

Ladders come in independent *groups*. Those of one group may be copies that have since diverged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from upix.api import log_sum
from upix_jumps.tempered.layout import Layout
from upix_mcmc import compute_r_hat_and_ess

_MAX_MONITORED_COUNT = 2000
_MIN_RECORD_COUNT = 8


class Record(NamedTuple):
    """One posterior draw for each group: values before rounding, NaN in the inactive columns."""

    values: np.ndarray
    log_joint: np.ndarray


class Mixing(NamedTuple):
    #: The least ESS, where a probability counts as 1/4 over its variance.
    effective_size: float = 1.0
    r_hat: float = math.inf
    #: The share of the largest squared error that is due to a trend.
    trend_fraction: float = 0.0


@dataclass(frozen=True)
class History:
    layout: Layout = field(default_factory=Layout)
    #: Each ladder adds a record and a bridge every `stride` sweeps.
    stride: int = 1
    records: tuple[Record, ...] = ()
    #: `Statistics.forward` and `backward` as [side, group, pair], for the present reference only.
    bridges: tuple[np.ndarray, ...] = ()
    #: Until this is set, the first quarter of the records counts as burn-in.
    is_warm: bool = False

    def extend(
        self, layout: Layout, records: Sequence[Record], bridges: Sequence[np.ndarray]
    ) -> History:
        old = self.convert(layout)
        return replace(old, records=(*old.records, *records), bridges=(*old.bridges, *bridges))

    def thin(self, copy_count: int) -> History:
        """Double the stride. Each group has `copy_count` ladders, which record together."""
        odd = len(self.bridges) % 2
        joined = tuple(map(np.logaddexp, self.bridges[odd::2], self.bridges[odd + 1 :: 2]))
        ages = np.arange(len(self.records))[::-1] // copy_count
        kept = tuple(x for x, age in zip(self.records, ages, strict=True) if age % 2 == 0)
        return replace(self, stride=2 * self.stride, records=kept, bridges=joined)

    def convert(self, layout: Layout) -> History:
        """Return the history in the columns of `layout`."""
        old, records = self.layout, self.records
        if records and (old.width, old.capacities) != (layout.width, layout.capacities):
            values = np.stack([record.values for record in records])
            missing = np.full((*values.shape[:2], layout.width), np.nan)
            values = layout.copy_columns(old, values, missing)
            records = tuple(map(Record, values, (record.log_joint for record in records)))
        return replace(self, layout=layout, records=records)

    def drop_burn_in(self) -> History:
        first = 0 if self.is_warm else len(self.records) // 4
        return replace(self, records=self.records[first:], is_warm=True)

    def drop_trend(self) -> History:
        """Drop a further quarter of the records if a trend is most of their error."""
        if self.drop_burn_in().diagnose().trend_fraction < 0.5:
            return self
        length = len(self.records) - len(self.records) // 4
        return replace(self, records=self.records[-length:])

    def stack_values(self) -> np.ndarray:
        """Return the values as [group, record, column]."""
        return np.stack([record.values for record in self.records], axis=1)

    def estimate_log_evidence(self) -> tuple[float, float]:
        """Return log Z and its standard error, by geometric bridges (Meng and Wong 1996)."""
        # The hot rungs must first adjust to the reference.
        if len(bridges := self.bridges[len(self.bridges) // 3 :]) < _MIN_RECORD_COUNT:
            return -math.inf, math.inf
        terms = np.stack(bridges, axis=2)
        totals = log_sum(terms.reshape(2, -1, terms.shape[-1]), 1)
        if not math.isfinite(log_evidence := float((totals[0] - totals[1]).sum())):
            return -math.inf, math.inf
        # Each record's first-order effect on log Z.
        ratios = np.exp(terms - totals[:, None, None]) * terms[0, ..., 0].size
        effects = (ratios[0] - ratios[1]).sum(axis=-1, keepdims=True)
        return log_evidence, math.sqrt(np.add(*_estimate_errors(effects))[0])

    def diagnose(self) -> Mixing:
        """Check an event of probability 1/2, or as near as there is, for each quantity."""
        if len(self.records) < _MIN_RECORD_COUNT:
            return Mixing()
        quantities = self._compute_quantities()
        draw_count = quantities[..., 0].size
        sample = quantities.reshape(draw_count, -1)[:: draw_count // 512 | 1]
        median = np.sort(np.nan_to_num(sample, nan=-np.inf), axis=0)[len(sample) // 2]
        above, not_below = quantities > median, quantities >= median
        is_closer = abs(above.mean(axis=(0, 1)) - 0.5) <= abs(not_below.mean(axis=(0, 1)) - 0.5)
        events = np.where(is_closer, above, not_below)
        noise, trend = _estimate_errors(events)
        variances = noise + trend
        worst = int(variances.argmax())
        # The largest of several noisy variances overstates the largest true one.
        degrees_of_freedom, rival_count = 2 * len(events), (variances >= variances.max() / 2).sum()
        inflation = special.chdtri(degrees_of_freedom, 0.5 / rival_count) / degrees_of_freedom
        variance = max(variances.max() / max(inflation, 1.0), 0.25 / draw_count)
        r_hats, _ = compute_r_hat_and_ess(1.0 * events[..., [0, 1, worst]])
        return Mixing(
            0.25 / variance, float(r_hats.max()), trend[worst] / (variances[worst] + 1e-300)
        )

    def _compute_quantities(self) -> np.ndarray:
        """The log density, the dimension, each single column, and each field's mean over slots."""
        layout, values = self.layout, self.stack_values()
        log_joint = np.stack([record.log_joint for record in self.records], axis=1)
        values = np.where(layout.is_discrete, np.floor(values), values)
        single_count = layout.blocks[0].start if layout.blocks else layout.width
        parts = [log_joint[..., None].round(8), np.isfinite(values).sum(axis=-1, keepdims=True)]
        parts.append(values[..., : single_count : 1 + single_count // _MAX_MONITORED_COUNT])
        for block in layout.blocks:
            own = values[..., block.columns].reshape(*log_joint.shape, -1, block.capacity)
            own = own[..., ~block.is_simplex, :]
            parts.append(np.nansum(own, axis=-1) / np.isfinite(own).sum(axis=-1))
        return np.concatenate(parts, axis=-1)


def _estimate_errors(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance and the squared bias of the mean of `series[group, record, quantity]`.

    The variance comes from batch means: whole groups are independent, and their thirds add degrees
    of freedom. Groups share the bias of their start, so a common trend counts as error too.
    """
    group_count, length = len(series), series.shape[1] // 3
    thirds = series[:, -3 * length :].reshape(group_count, 3, length, -1).mean(axis=2)
    between = thirds.mean(axis=1).var(axis=0, ddof=1) / group_count
    within = thirds.var(axis=0, ddof=1).mean(axis=0) / (3 * group_count)
    trend = thirds[:, 2] - thirds[:, 0]
    # A trend counts where it is significant, with Bonferroni's correction after the first two.
    levels = 0.025 / np.where(np.arange(series.shape[2]) < 2, 1, series.shape[2])
    noise = special.stdtrit(group_count - 1, levels) ** 2 * trend.var(axis=0, ddof=1) / group_count
    excess = trend.mean(axis=0) ** 2 - noise
    return np.maximum((between + within) / 2, 0.8 * between), np.maximum(excess, 0.0) / 4
