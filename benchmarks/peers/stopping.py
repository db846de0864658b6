"""The estimate and the stopping rule of the peers whose chains move between dimensions."""

import numpy as np


def summarize_counts(counts, max_count, tolerance, points=None):
    """Return the pmf of `counts[chain, draw]`, or with `points` its cdf at those.

    Chains do not interact, so their variance gives the standard error. A quarter is burn-in.
    """
    kept = counts[:, counts.shape[1] // 4 :, None]
    keys = range(max_count + 1) if points is None else points
    frequencies = (kept == np.array(keys) if points is None else kept <= points).mean(axis=1)
    error = float(frequencies.std(axis=0, ddof=1).max() / np.sqrt(len(counts)))
    return {
        "estimate": dict(zip(keys, frequencies.mean(axis=0).tolist(), strict=True)),
        "is_converged": error <= tolerance,
        "standard_error": error,
    }
