"""Compute the reference answer of the case `voronoi_field`, with no use of UPIX's samplers.

python benchmarks/voronoi_reference.py [STEPS]

Independent birth-death chains run in NumPy, with the levels integrated out. They take about
80,000 steps to forget their start.
"""

import sys

import numpy as np

from cases.partitions import MAX_COUNT, compute_log_marginal, simulate_field
from peers.stopping import summarize_counts

CHAIN_COUNT, THINNING = 128, 50
# An unused slot has its nucleus here, where it is nearest to no location.
UNUSED = 10.0


def sample_counts(locations, y, step_count, rng):
    """Return the number of cells as [chain, draw]. A chain's cells are in any of its slots."""
    rows, data = np.arange(CHAIN_COUNT), np.tile(y, CHAIN_COUNT)
    nuclei = rng.uniform(size=(CHAIN_COUNT, MAX_COUNT, 2))
    nuclei[:, MAX_COUNT // 2 :] = UNUSED

    def measure_distances(positions):
        return (positions**2).sum(axis=1, keepdims=True) - 2 * positions @ locations.T

    def compute_log_likelihood(cells):
        keys, size = (cells + MAX_COUNT * rows[:, None]).ravel(), CHAIN_COUNT * MAX_COUNT
        terms = compute_log_marginal(np.bincount(keys, None, size), np.bincount(keys, data, size))
        return terms.reshape(CHAIN_COUNT, -1).sum(axis=1)

    # [chain, slot, location]: squared distances, less a term that all slots share.
    distances = np.stack([measure_distances(nuclei[:, x]) for x in range(MAX_COUNT)], axis=1)
    cells, nearest = distances.argmin(axis=1), distances.min(axis=1)
    log_likelihood, counts = compute_log_likelihood(cells), []
    for step in range(step_count):
        is_used = nuclei[..., 0] != UNUSED
        count, move = is_used.sum(axis=1), rng.integers(4, size=CHAIN_COUNT)
        is_birth, is_death = move == 0, move == 1
        slot = (rng.random(is_used.shape) * (is_used != is_birth[:, None])).argmax(axis=1)
        scale = 10 ** rng.uniform(-2, -0.3, (CHAIN_COUNT, 1))
        position = (nuclei[rows, slot] + scale * rng.normal(size=(CHAIN_COUNT, 2))) % 1
        position[is_birth], position[is_death] = rng.random((is_birth.sum(), 2)), UNUSED
        old, new = distances[rows, slot], measure_distances(position)
        distances[rows, slot] = new
        new_cells = np.where(new < nearest, slot[:, None], cells)
        new_nearest = np.minimum(new, nearest)
        # Only the locations of the changed cell need a search over all slots.
        chain, location = np.nonzero(cells == slot[:, None])
        candidates = distances[chain, :, location]
        new_cells[chain, location] = owners = candidates.argmin(axis=1)
        new_nearest[chain, location] = candidates[np.arange(len(chain)), owners]
        proposed, new_count = compute_log_likelihood(new_cells), count + is_birth - is_death
        is_accepted = rng.exponential(size=CHAIN_COUNT) > log_likelihood - proposed
        is_accepted &= (new_count >= 1) & (new_count <= MAX_COUNT)
        distances[rows, slot] = np.where(is_accepted[:, None], new, old)
        nuclei[rows[is_accepted], slot[is_accepted]] = position[is_accepted]
        cells[is_accepted], nearest[is_accepted] = new_cells[is_accepted], new_nearest[is_accepted]
        log_likelihood[is_accepted] = proposed[is_accepted]
        if step % THINNING == 0:
            counts.append(count)
    return np.transpose(counts)


if __name__ == "__main__":
    step_count = int(sys.argv[1]) if len(sys.argv) > 1 else 240_000
    counts = sample_counts(*simulate_field(), step_count, np.random.default_rng(1))
    summary = summarize_counts(counts, MAX_COUNT, 0.0, tuple(range(1, MAX_COUNT + 1)))
    print("P(k ≤ 1, 2, ...):", [round(x, 3) for x in summary["estimate"].values()])
    print(f"Largest standard error: {summary['standard_error']:.3f}")
