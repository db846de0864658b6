"""Rank-normalized split R-hat and effective sample size, ESS (Vehtari et al. 2021)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from upix.api import Particles, Space

_MAX_COLUMN_COUNT, _MAX_ELEMENT_COUNT, _RANK_BIN_COUNT = 64, 2**21, 256


class Diagnostics(NamedTuple):
    """The maximum R-hat, the minimum ESS, and whether any quantity drifts."""

    r_hat: float
    effective_size: float
    has_drift: bool


def diagnose_chains(space: Space, trace: Particles) -> Diagnostics:
    """Diagnose the log density and the sites. A large site is represented by some elements."""
    site_columns = [np.arange(part.start, part.stop) for part in space.slices.values()]
    site_columns = sorted((indices for indices in site_columns if indices.size), key=len)
    # Every site's first element precedes any site's second, so that all scalars are monitored.
    ranks = np.concatenate([np.arange(len(indices)) for indices in site_columns])
    count = int(np.clip(_MAX_ELEMENT_COUNT // trace.log_prior.size, 8, _MAX_COLUMN_COUNT))
    count = max(count, min(len(site_columns), 4 * _MAX_COLUMN_COUNT))
    selected = np.argsort(ranks, kind="stable")[:count]
    shuffled = [np.random.default_rng(0).permutation(indices) for indices in site_columns]
    columns = np.concatenate(shuffled)[selected]
    site_indices = np.repeat(np.arange(len(site_columns)), list(map(len, site_columns)))[selected]
    log_densities = trace.log_prior + trace.log_likelihood
    return diagnose_draws(trace.position[..., columns], log_densities, site_indices)


def diagnose_draws(draws: np.ndarray, log_densities: np.ndarray, groups: np.ndarray) -> Diagnostics:
    """Diagnose `draws[chain, draw, column]` and `log_densities[chain, draw]`.

    Columns with the same entry in `groups` are expected to mix alike, as a site's elements are.
    """
    # A log density that is constant up to rounding error is set to zero.
    log_densities = log_densities * (np.ptp(log_densities) > 1e-9 * np.abs(log_densities).max())
    monitored = np.concatenate([draws, log_densities[..., None]], axis=-1)
    r_hats, sizes = compute_r_hat_and_ess(monitored)
    groups = np.append(groups, -1)
    inverse_ess = max(_debias_maximum(1 / sizes[groups == group]) for group in np.unique(groups))
    return Diagnostics(
        _debias_r_hat(r_hats, *log_densities.shape),
        1 / max(inverse_ess, 1 / log_densities.size),
        len(monitored) > 1 and detect_drift(monitored),
    )


def detect_drift(draws: np.ndarray) -> bool:
    """Return whether location or scale differs between the chains' first and last thirds.

    This is a paired t-test over chains. It detects chains that are still dispersing from one point,
    which R-hat does not.
    """
    chain_count, length = draws.shape[:2]
    draws = draws[:, :: 1 + length // 192]
    third = draws.shape[1] // 3
    low, median, high = np.quantile(draws[:256], [0.25, 0.5, 0.75], axis=(0, 1))
    indicators = np.concatenate([draws > median, (draws > high) | (draws < low)], axis=-1)
    changes = indicators[:, -third:].mean(axis=1) - indicators[:, :third].mean(axis=1)
    standard_errors = changes.std(axis=0, ddof=1) / np.sqrt(chain_count)
    confidence = 1 - 1e-3 / indicators.shape[-1]
    # A lower limit for the threshold: a few short chains may have zero sample variance.
    min_threshold = max(special.ndtri(confidence) * np.sqrt(0.5 / (third * chain_count)), 0.01)
    thresholds = np.maximum(
        special.stdtrit(chain_count - 1, confidence) * standard_errors, min_threshold
    )
    return bool((np.abs(changes.mean(axis=0)) > thresholds).any())


def _debias_maximum(inverse_sizes: np.ndarray) -> float:
    """Return the maximum of noisy estimates of 1 / ESS, corrected for selection bias."""
    largest = inverse_sizes.max()
    inflation = 1 + np.sqrt(2 * np.log(len(inverse_sizes)) * 6 * largest)
    return float(max(inverse_sizes.mean(), largest / inflation))


def _debias_r_hat(r_hats: np.ndarray, chain_count: int, length: int) -> float:
    """Return the maximum of `r_hats`, less its expected excess for independent draws."""
    degrees_of_freedom = 2 * chain_count - 1
    expected_excess = special.chdtri(degrees_of_freedom, 0.5 / len(r_hats)) / degrees_of_freedom - 1
    return float(np.sqrt(max(r_hats.max() ** 2 - expected_excess / (length // 2), 1.0)))


def compute_r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return R-hat and the ESS of each column of `draws[chain, draw, column]`.

    Both are undefined for a constant column, which gets 1 and infinity.
    """
    pairs = [_diagnose_column(draws[..., column]) for column in range(draws.shape[-1])]
    r_hats, sizes = np.array(pairs).T
    return r_hats, sizes


def _diagnose_column(draws: np.ndarray) -> tuple[float, float]:
    length = draws.shape[1] // 2
    halves = _compute_normal_scores(np.concatenate([draws[:, :length], draws[:, -length:]]))
    if not np.ptp(halves):
        return 1.0, np.inf
    means = halves.mean(axis=1, keepdims=True)
    fft_length = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(halves - means, fft_length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=0)
    covariances = np.fft.irfft(power, fft_length)[:length] / length
    within, total = covariances[0] * length / (length - 1), covariances[0] + means.var(ddof=1)
    correlations = 1 - (within - covariances) / total
    correlations[0] = 1.0
    # The initial monotone sequence estimator (Geyer 1992).
    pairs = np.minimum.accumulate(correlations[: length // 2 * 2].reshape(-1, 2).sum(axis=1))
    autocorrelation_time = max(2 * pairs[pairs > 0].sum() - 1, 1.0)
    r_hat = float(np.sqrt(total / max(within, 1e-6 * total)))
    # The two halves of a stuck chain count as one draw.
    return r_hat, halves.size / autocorrelation_time / (2 - 1 / max(r_hat, 1.0) ** 2)


def _compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Return the normal quantiles of the ranks of `values`, binned to about 256 levels."""
    sample = np.sort(values.ravel()[:: (values.size // 4096) | 1])
    edges = np.unique(sample[:: max(1, len(sample) // _RANK_BIN_COUNT)])
    bins = np.searchsorted(edges, values, side="right")
    counts = np.bincount(bins.ravel())
    return special.ndtri(np.maximum(np.cumsum(counts) - counts / 2, 0.5) / values.size)[bins]
