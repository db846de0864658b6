"""Piecewise-constant signals with an unknown number of pieces, and the posterior of that number.

In both models the count is uniform on 1 to `MAX_COUNT`, positions are uniform, levels are
Normal(0, `LEVEL_SD`), and the noise is standard normal.
"""

import jax.numpy as jnp
import numpy as np
from scipy import special

from upix import dist, model, sample

MAX_COUNT, LEVEL_SD = 40, 2.0


@model
def change_points(y):
    k = sample("k", dist.DiscreteUniform(1, MAX_COUNT))
    changes = sample("changes", dist.Uniform(0.0, len(y) - 1.0).expand([k]))
    levels = sample("levels", dist.Normal(0.0, LEVEL_SD).expand([k + 1]))
    segments = jnp.searchsorted(jnp.sort(changes), np.arange(len(y)))
    sample("y", dist.Normal(levels[segments], 1.0), observed=y)


@model
def voronoi_cells(locations, y):
    k = sample("k", dist.DiscreteUniform(1, MAX_COUNT))
    nuclei = sample("nuclei", dist.Uniform(0.0, 1.0).expand([k, 2]))
    levels = sample("levels", dist.Normal(0.0, LEVEL_SD).expand([k]))
    cells = compute_squared_distances(locations, nuclei).argmin(axis=1)
    sample("y", dist.Normal(levels[cells], 1.0), observed=y)


def compute_squared_distances(locations, nuclei):
    return ((locations[:, None] - nuclei) ** 2).sum(axis=-1)


def simulate_series(point_count: int = 800, change_count: int = 18) -> np.ndarray:
    rng = np.random.default_rng(0)
    changes = np.sort(rng.uniform(0, point_count - 1, change_count))
    levels = rng.normal(0, LEVEL_SD, change_count + 1)
    return rng.normal(levels[np.searchsorted(changes, np.arange(point_count))])


def simulate_field(point_count: int = 150, cell_count: int = 10) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    locations, nuclei = rng.uniform(size=(point_count, 2)), rng.uniform(size=(cell_count, 2))
    cells = compute_squared_distances(locations, nuclei).argmin(axis=1)
    return locations, rng.normal(rng.normal(0, LEVEL_SD, cell_count)[cells])


def compute_log_marginal(sizes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return a piece's log likelihood with its level integrated out, less that at level zero."""
    return (totals**2 / (sizes + LEVEL_SD**-2) - np.log1p(sizes * LEVEL_SD**2)) / 2


def compute_change_pmf(y: np.ndarray) -> np.ndarray:
    """Return the exact posterior of k = 1 to `MAX_COUNT`, by a recursion over segments.

    k change points occupy m given gaps between the data with probability m! S(k, m) / gaps^k, where
    S is the Stirling number of the second kind.
    """
    edges, sums = np.arange(len(y) + 1), np.append(0, np.cumsum(y))
    sizes = edges - edges[:, None]
    segments = compute_log_marginal(np.maximum(sizes, 0), sums - sums[:, None])
    segments[sizes <= 0] = -np.inf
    prefixes, log_evidences = segments[0], []
    for _ in range(MAX_COUNT):
        prefixes = special.logsumexp(prefixes[:, None] + segments, axis=0)
        log_evidences.append(prefixes[-1])
    counts = np.arange(1, MAX_COUNT + 1)
    surjections = special.factorial(counts) * special.stirling2(counts[:, None], counts)
    log_joint = special.logsumexp(np.array(log_evidences), b=surjections, axis=1)
    return special.softmax(log_joint - counts * np.log(len(y) - 1))
