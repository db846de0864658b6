"""Each kernel, through method "mcmc", against a closed-form posterior over two SLPs."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from upix import dist, factor, model, sample
from upix_kernels import AGESS, DHMC, MH, RW, Gibbs, Tempering
from upix_mcmc import MCMC, MCMCStep, MCMCSteps, Variables

COUNTS = np.array([3, 7])
TOLERANCE = 0.02


@model
def rates():
    """One rate or two, chosen by the sign of a continuous variable."""
    x = sample("x", dist.Normal(0.3, 1.0))
    rate = sample("rate", dist.Gamma(2.0, 0.5).expand((2,) if x > 0 else (1,)))
    sample("counts", dist.Poisson(rate), observed=COUNTS)


def compute_log_marginal(counts):
    total = counts.sum()
    log_gammas = special.gammaln(2 + total) - special.gammaln(counts + 1).sum()
    return log_gammas + 2 * np.log(0.5) - (2 + total) * np.log(0.5 + len(counts))


LOG_Z_TWO_RATES = (
    stats.norm.logcdf(0.3) + compute_log_marginal(COUNTS[:1]) + compute_log_marginal(COUNTS[1:])
)
LOG_Z = np.logaddexp(LOG_Z_TWO_RATES, stats.norm.logcdf(-0.3) + compute_log_marginal(COUNTS))


def get_rate_conditional(values):
    if len(values["rate"]) == 2:
        return dist.Gamma(2.0 + COUNTS, 1.5)
    return dist.Gamma(2.0 + COUNTS.sum(), 2.5)


def propose_random_walk(values):
    size = sample("size", dist.Uniform(0.2, 1.2))
    sample("x", dist.Normal(values["x"], size))
    sample("rate", dist.LogNormal(jnp.log(values["rate"]), size / 2))


KERNELS = {
    "default": None,
    "rw": "rw",
    "rw by element": RW(single=True),
    "rw with a proposal": RW(lambda x: dist.Normal(0.9 * x, 1.5)),
    "rw with a proposal by element": RW(lambda x: dist.Uniform(x - 2, x + 3), single=True),
    "hmc": "hmc",
    "agess": "agess",
    "dhmc": DHMC(4, 0.3, 0.9),
    "dhmc partly smooth": DHMC(4, 0.2, 0.4, discontinuous="x"),
    "mh": MH(propose_random_walk),
    "gibbs": MCMCSteps(MCMCStep("rate", Gibbs(get_rate_conditional)), MCMCStep(~Variables("rate"))),
    "tempering": Tempering("rw", betas=(1, 0.3, 0)),
}


def assert_rates(result):
    assert_evidence(result, LOG_Z)
    (two_rates,) = (slp for slp in result.slps if slp.draws("rate")[0].shape[1] == 2)
    assert_within(two_rates.weight, np.exp(LOG_Z_TWO_RATES - LOG_Z), two_rates.weight_se)
    effective_size = two_rates.diagnostics["effective_size"]
    rate, x = stats.gamma(2 + COUNTS, scale=1 / 1.5), stats.truncnorm(-0.3, np.inf, 0.3)
    assert_within(two_rates.mean("rate"), rate.mean(), rate.std() / effective_size**0.5)
    assert_within(two_rates.mean("x"), x.mean(), x.std() / effective_size**0.5)
    is_below = two_rates.draws("rate")[0] < rate.ppf(0.2)
    assert_within(is_below.mean(axis=0), 0.2, 0.4 / effective_size**0.5)
    assert two_rates.diagnostics["r_hat"] < 1.05


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_recovers_the_posterior(name):
    assert_rates(upix.infer(rates(), method="mcmc", kernel=KERNELS[name], tolerance=TOLERANCE))


@pytest.mark.parametrize(
    "name",
    [
        name if name == "dhmc" else pytest.param(name, marks=pytest.mark.slow)
        for name in KERNELS
        if name not in ("default", "gibbs")
    ],
)
def test_long_compiled_chains_recover_the_posterior(name):
    method = MCMC(KERNELS[name], chains=4, steps=30_000)
    assert_rates(upix.infer(rates(), method=method, tolerance=TOLERANCE))


def test_dhmc_accepts_a_mask_of_discontinuous_elements():
    @model
    def mixed():
        x = sample("x", dist.Normal(0.0, 1.0).expand((2,)))
        count = sample("count", dist.Poisson(3.0))
        factor("step", jnp.where(x[0] > 0, np.log(3.0), 0.0) + count * np.log(0.5) + x[1])

    kernel = DHMC(4, 0.3, 0.6, discontinuous={"x": [True, False]})
    result = upix.infer(mixed(), method="mcmc", kernel=kernel, tolerance=0.02)
    assert_within((result.draws("x")[0][:, 0] > 0).mean(), 0.75, 0.02)
    assert_within(result.mean("x")[1], 1.0, 0.04)
    assert_pmf(result, "count", {k: stats.poisson.pmf(k, 1.5) for k in range(5)}, 0.02)


def test_agess_with_sweeps_adapts_to_a_correlated_target():
    scales = np.geomspace(0.01, 10, 12)
    covariance = (0.1 * np.eye(12) + 0.9) * np.outer(scales, scales)

    @model
    def correlated():
        sample("x", dist.MultivariateNormal(scales, covariance))

    method = MCMC(AGESS(), start={"x": np.zeros(12)})
    result = upix.infer(correlated(), method=method, tolerance=0.02)
    assert_within(result.mean("x") / scales, 1.0, 0.04)
    assert_within(result.sd("x") / scales, 1.0, 0.04)
