"""Dense scans along the coordinates in which the likelihood is rough, such as a frequency.

With the other coordinates optimized at a wrong value of the scanned one, its component has next to
no amplitude. The scan is then a matched filter on the residual of the other components, as a
periodogram is (matching pursuit, Mallat and Zhang 1993).
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import qr
from scipy.ndimage import maximum_filter1d, median_filter, uniform_filter1d

from upix.api import SLP, Meter, Target
from upix.graph import ancestors
from upix_estimators import draw_prior_positions
from upix_importance.budget import get_evaluation_cost
from upix_importance.search.optimizer import Optimizer
from upix_numerics import NEGLIGIBLE_LOG_RATIO

# Second differences change sign at 73% of the points in white noise, and at this share in a
# sinusoid with five points to a cycle. Above it, a stretch of a profile is not resolved.
_MAX_INFLECTION_RATE, _WINDOW = 0.4, 33
#: In more dimensions, optimizing coordinate by coordinate is too expensive.
MAX_SCAN_DIMENSION = 64
# The most points of a scan, and the most nominal cost of its profiles.
_MAX_POINT_COUNT, _MAX_SCAN_COST = 2**18, 1.5e9
# Profiles of one scan, each with other values of the phase and the like; and peaks in a batch.
_PROFILE_COUNT, _BATCH_SIZE, _MAX_PEAK_COUNT = 4, 16, 256
# Keeps whitening from amplifying the rounding in profiles that are linearly dependent.
_RIDGE = 0.05

#: The points so far, and the columns of each scan that is still to run.
type _ScanState = tuple[np.ndarray, list[list[int]]]


def may_oscillate(slp: SLP) -> bool:
    """Return whether the likelihood takes the sine or cosine of an array of latent phases."""
    return (
        slp.space.dimension <= MAX_SCAN_DIMENSION
        and not slp.space.is_discrete.any()
        and any(
            node.kind in ("sin", "cos") and node.size > slp.space.dimension
            for node in ancestors([site.log_prob for site in slp.sites])
        )
    )


def has_narrow_peaks(slp: SLP, meter: Meter, rng: np.random.Generator) -> bool:
    """Return whether the likelihood oscillates hundreds of times along a coordinate's prior."""
    if not may_oscillate(slp):
        return False
    optimizer, count = Optimizer(Target.of(slp, meter), rng), 4096
    base = optimizer.prior_positions[optimizer.evaluate(optimizer.prior_positions).argmax()]
    columns = find_rough_coordinates(optimizer, base)[:2]
    return any(len(_trace_profiles(optimizer, base[None], [x], count)[0]) >= count for x in columns)


def count_affordable_peaks(slp: SLP) -> int:
    """Return how many peaks cost as much as profiles may, at 500 evaluations per coordinate."""
    cost = 500 * slp.space.dimension * get_evaluation_cost(slp)
    return max(_BATCH_SIZE, int(_MAX_SCAN_COST / cost))


def scan_rough_coordinates(
    optimizer: Optimizer, points: np.ndarray, budget: float, meter: Meter
) -> np.ndarray:
    """Return `points` and the ends of scans through the best point so far.

    Scans take turns, until a whole round finds no far better point or they have cost `budget`.
    """
    start_cost = meter.cost

    def list_scans(points: np.ndarray) -> list[list[int]]:
        best = points[optimizer.evaluate(points).argmax()]
        columns = find_rough_coordinates(optimizer, best).tolist()
        groups = group_coordinates(optimizer, best, columns)
        return [x for x in groups if len(x) > 1] + [[column] for column in columns]

    def scan_next(state: _ScanState) -> _ScanState:
        points, (columns, *waiting) = state
        values = optimizer.evaluate(points)
        ends = _scan(optimizer, points[values.argmax()], columns)
        points = np.vstack([points, ends])
        # The highest of n peaks in noise gains only about log n, which changes no other scan.
        if len(ends) and optimizer.evaluate(ends[0]) > values.max() + NEGLIGIBLE_LOG_RATIO:
            waiting += [x for x in list_scans(points) if x != columns and x not in waiting]
        return points, waiting

    def is_running(state: _ScanState) -> bool:
        return bool(state[1]) and meter.cost - start_cost < budget

    return meter.run_while(is_running, scan_next, (points, list_scans(points)), optimizer.rng)[0]


def find_rough_coordinates(optimizer: Optimizer, position: np.ndarray) -> np.ndarray:
    """Return the coordinates that 32 prior quantiles do not resolve, the roughest first."""
    grids = np.sort(optimizer.prior_positions, axis=0)[4::8].T
    is_moved = np.eye(len(position), dtype=bool)[:, None]
    points = np.where(is_moved, grids[..., None], position).reshape(-1, len(position))
    profiles = optimizer.target.evaluate(points).log_likelihood.reshape(grids.shape)
    rates = _compute_inflection_rates(grids, profiles).max(axis=1)
    return np.argsort(-rates)[: np.count_nonzero(rates > _MAX_INFLECTION_RATE)]


def group_coordinates(
    optimizer: Optimizer, position: np.ndarray, columns: list[int]
) -> list[list[int]]:
    """Partition `columns` by whether they interact, as the rate and the sweep of a chirp do.

    Two interact if the mixed difference of the density is nearly as large as the plain ones.
    """
    if len(columns) < 2:
        return [columns] if columns else []
    is_moved = np.eye(len(position), dtype=bool)[columns]
    is_moved = (is_moved | is_moved[:, None])[:, :, None]
    points = np.where(is_moved, optimizer.prior_positions[:16], position)
    changes = optimizer.evaluate(points) - optimizer.evaluate(position)
    plain = np.einsum("iij->ij", changes)
    mixed, sizes = (np.median(abs(x), axis=-1) for x in (changes - plain - plain[:, None], plain))
    labels = np.arange(len(columns))
    for first, second in np.argwhere(mixed > 0.7 * np.maximum(sizes, sizes[:, None])):
        labels[labels == labels[second]] = labels[first]
    return [np.sort(np.array(columns)[labels == x]).tolist() for x in np.unique(labels)]


def remove_components(optimizer: Optimizer, position: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return eight points with `columns` at prior draws, and the other coordinates optimized.

    They are ordered by their median density at further draws, which is highest where the components
    of those coordinates have the least amplitude.
    """
    is_rough = np.isin(np.arange(position.shape[-1]), columns)
    draws = optimizer.rng.choice(optimizer.prior_positions, (9, 8))

    def compute_medians(points: np.ndarray) -> np.ndarray:
        return np.median(optimizer.evaluate(np.where(is_rough, draws[1:, :1], points)), axis=0)

    points = optimizer.complete(np.where(is_rough, draws[0], position), is_rough)
    ends = optimizer.maximize(points, is_fixed=is_rough, pass_count=1)
    points = np.where((compute_medians(ends) > compute_medians(points))[:, None], ends, points)
    return points[np.argsort(-compute_medians(points))]


def _redraw_free(optimizer: Optimizer, points: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Redraw each of `columns` from the prior where that costs little, so that phases differ."""
    for column in columns:
        trials = np.tile(points, (4, 1, 1))
        prior_values = optimizer.prior_positions[:, column]
        trials[:3, :, column] = optimizer.rng.choice(prior_values, (3, len(points)))
        values = optimizer.evaluate(trials)
        points = trials[
            (values >= values[-1] - NEGLIGIBLE_LOG_RATIO / 2).argmax(axis=0), range(len(points))
        ]
    return points


def _select_orthogonal(optimizer: Optimizer, points: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return a few `points` whose profiles are least correlated, as a sine's and a cosine's are."""
    grid = optimizer.prior_positions[:48, columns]
    profiles = _evaluate_profiles(optimizer, points, columns, grid)
    medians = np.median(profiles, axis=1, keepdims=True)
    profiles = np.where(np.isfinite(profiles - medians), profiles - medians, 0.0)
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-300
    # Pivoting takes the longest column first, so a large amplitude counts against a point.
    profiles /= 1 + np.nan_to_num(medians.max() - medians, nan=np.inf) / NEGLIGIBLE_LOG_RATIO
    return points[qr(profiles.T, mode="r", pivoting=True)[1][:_PROFILE_COUNT]]


def _scan(optimizer: Optimizer, position: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return optimized points at the highest peaks along `columns`, the best first.

    Further peaks are tried while most of a batch are as high as the best, as aliases are. If they
    are cheap, it is enough that one has about a hundredth of its density, as in noise.
    """
    bases = remove_components(optimizer, position, columns)
    # Only a coordinate that the data leave free at a base can be in the wrong basin at a peak.
    is_scanned = np.isin(np.arange(len(position)), columns)
    is_held = is_scanned | (optimizer.estimate_scales(bases[0]) < optimizer.prior_scales / 4)
    bases = _redraw_free(optimizer, np.tile(bases[:6], (3, 1)), np.flatnonzero(~is_held))
    bases = _select_orthogonal(optimizer, bases, columns)
    peaks = _find_peaks(optimizer, bases, columns)
    ends, values = np.empty((0, len(position))), np.empty(0)
    for first in range(0, len(peaks), _BATCH_SIZE):
        # An amplitude of the wrong sign would push a free coordinate off its peak.
        starts = optimizer.complete(peaks[first : first + _BATCH_SIZE], is_held)
        batch = optimizer.maximize(optimizer.maximize(starts, is_fixed=is_scanned, pass_count=1))
        ends, values = np.vstack([ends, batch]), np.append(values, optimizer.evaluate(batch))
        decreases = values.max() - values[-len(batch) :]
        is_affordable = len(ends) < count_affordable_peaks(optimizer.target.slp)
        has_minor_peak = np.any((decreases > 0.1) & (decreases < 5))
        if np.median(decreases) > 2 and not (is_affordable and has_minor_peak):
            break
    return ends[np.argsort(-values)]


def _find_peaks(optimizer: Optimizer, bases: np.ndarray, columns: list[int]) -> np.ndarray:
    """Return points at the peaks of the power along `columns`, the highest first.

    The power is the sum of the squares of the bases' whitened profiles, so it does not depend on
    the phase, even if most bases share one. Several columns are drawn at random.
    """
    slp = optimizer.target.slp
    count = _MAX_SCAN_COST / len(bases) / get_evaluation_cost(slp)
    count = int(np.clip(count, 4096, _MAX_POINT_COUNT))
    if len(columns) == 1:
        grid, profiles = _trace_profiles(optimizer, bases, columns, count)
    else:
        grid = draw_prior_positions(slp, count // 2, optimizer.rng)[:, columns]
        profiles = _evaluate_profiles(optimizer, bases, columns, grid)
    detrended = [x - median_filter(x, 3 * _WINDOW) for x in profiles]
    scores = np.nan_to_num(detrended, posinf=0, neginf=0)
    scores /= scores.std(axis=1, keepdims=True) + 1e-300
    correlations = scores @ scores.T / len(grid) + _RIDGE * np.eye(len(bases))
    power = np.vecdot(scores, np.linalg.solve(correlations, scores), axis=0)
    rows = np.flatnonzero((power > 0) & (power == maximum_filter1d(power, 5)))
    rows = rows[np.argsort(-power[rows])[:_MAX_PEAK_COUNT]]
    peaks = bases[scores[:, rows].argmax(axis=0)]
    peaks[:, columns] = grid[rows].reshape(len(rows), len(columns))
    return peaks


def _evaluate_profiles(
    optimizer: Optimizer, bases: np.ndarray, columns: list[int], grid: np.ndarray
) -> np.ndarray:
    """Return the log likelihood of each of `bases`, with `columns` at each row of `grid`."""
    profiles = []
    for base in bases:
        points = np.tile(base, (len(grid), 1))
        points[:, columns] = grid.reshape(len(grid), len(columns))
        profiles.append(optimizer.target.evaluate(points).log_likelihood)
    return np.array(profiles)


def _trace_profiles(
    optimizer: Optimizer, bases: np.ndarray, columns: list[int], max_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sorted grid along one column and the profiles on it, split until resolved."""
    rng, (column,) = optimizer.rng, columns
    is_discrete = optimizer.target.slp.space.is_discrete[column]
    grid, profiles = np.empty(0), np.empty((len(bases), 0))
    # Even between every eighth draw, since the gaps between single draws vary widely.
    knots = np.sort(optimizer.prior_positions[:, column])[np.r_[0:256:8, -1]]
    added = np.interp((np.arange(256) + rng.uniform(0.2, 0.8, 256)) / 8, np.arange(33), knots)
    added = np.unique(added.round() if is_discrete else added)
    while added.size and grid.size < max_count:
        grid, order = np.unique(np.append(grid, added), return_index=True)
        added_profiles = _evaluate_profiles(optimizer, bases, columns, added)
        profiles = np.hstack([profiles, added_profiles])[:, order]
        if grid.size < 4:
            break
        rates = _compute_inflection_rates(grid, profiles).max(axis=0)
        rates = maximum_filter1d(rates, _WINDOW // 4)
        is_split, widths = np.pad(rates, 1, "edge") > _MAX_INFLECTION_RATE, np.diff(grid)
        # Splitting only the wider intervals evens out the grid. Jitter prevents aliasing.
        is_split &= widths > uniform_filter1d(widths, _WINDOW) / 2
        added = (grid[:-1] + widths * rng.uniform(0.35, 0.65, widths.size))[is_split]
        added = np.setdiff1d(added.round() if is_discrete else added, grid)
    return grid, profiles


def _compute_inflection_rates(grid: np.ndarray, profile: np.ndarray) -> np.ndarray:
    """Return the local share of intervals across which the curvature changes its sign."""
    widths = np.diff(grid)
    min_widths = np.minimum(widths[..., 1:], widths[..., :-1])
    second_differences = np.diff(np.diff(profile) / widths) * min_widths
    is_above_rounding = np.abs(second_differences) > 1e-10 * (1 + np.abs(profile[..., 1:-1]))
    is_valid = is_above_rounding & np.isfinite(second_differences)
    signs = np.where(is_valid, np.sign(second_differences), 0.0)
    return uniform_filter1d(1.0 * (signs[..., 1:] * signs[..., :-1] < 0), _WINDOW)
