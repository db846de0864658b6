"""When did the rate of daily counts change? The counts are simulated, with 15 changes.

The rates have conjugate priors and are integrated out, so the chains move only the change points.
"""

import jax.numpy as jnp
import numpy as np

import upix
from upix import dist, model, sample


@model
def piecewise_rate(counts, max_change_count):
    days = np.arange(len(counts))
    k = sample("k", dist.DiscreteUniform(0, max_change_count))
    changes = sample("changes", dist.Uniform(0.0, days[-1]).expand([k]))
    rates = sample("rates", dist.Gamma(2.0, 0.2).expand([k + 1]))
    daily_rates = rates[jnp.searchsorted(jnp.sort(changes), days)]
    sample("counts", dist.Poisson(daily_rates), observed=counts)
    return daily_rates


def main(quick: bool = False) -> None:
    day_count, change_count, tolerance = (40, 2, 0.2) if quick else (730, 15, 0.03)
    rng = np.random.default_rng(0)
    changes = np.sort(rng.uniform(0, day_count, change_count))
    rates = rng.gamma(2.0, 5.0, change_count + 1)[np.searchsorted(changes, np.arange(day_count))]
    result = upix.infer(piecewise_rate(rng.poisson(rates), 3 * change_count), tolerance=tolerance)
    print(result.summary(max_slps=5))
    print(f"Change points: {result.mean('k'):.1f} on average, {change_count} simulated")
    print(f"RMS error of the mean rate: {np.mean((result.mean('return') - rates) ** 2) ** 0.5:.2f}")


if __name__ == "__main__":
    main()
