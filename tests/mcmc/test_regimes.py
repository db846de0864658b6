"""Selectors, regimes, users' proposals and the subclass style."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import upix
from checks import assert_evidence, assert_pmf, assert_within
from upix import dist, model, sample
from upix.api import TracedBackend
from upix_kernels import AGESS, DHMC, MH, RW, Gibbs, Tempering
from upix_mcmc import MCMC, MCMCDCC, Complement, MCMCStep, MCMCSteps, Variables, VariableSet


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.sets(st.text("ab.*", max_size=3)), st.text("ab.*", max_size=3))
def test_selectors_agree(names, name):
    is_selected = name in names
    for form in (names, sorted(names), VariableSet(*names), names.__contains__):
        assert MCMCStep(form, "rw").selector(name) == is_selected
        assert Complement(form)(name) != is_selected


def test_a_pattern_must_match_the_whole_name():
    assert [Variables(r"x_\d")(name) for name in ("x_1", "x_12", "ax_1")] == [True, False, False]
    assert (~Variables("x"))("y")


@model
def nested_bounds():
    top = sample("top", dist.Uniform(0.0, 1.0))
    sample("below", dist.Uniform(0.0, top))
    sample("shares", dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])))
    sample("k", dist.Poisson(2.0))


def test_a_latent_that_no_step_covers_raises():
    regime = MCMCSteps(MCMCStep({"top", "shares", "k"}))
    with pytest.raises(upix.ModelError, match=r"(?s)covers 'below'.*test_regimes.py"):
        upix.infer(nested_bounds(), method="mcmc", kernel=regime)


def test_proposals_act_on_values_whatever_the_support():
    regime = MCMCSteps(
        MCMCStep("top", RW(lambda x: dist.Normal(x, 0.4))),
        # A wrong conditional, which the Metropolis test corrects.
        MCMCStep("below", Gibbs(lambda v: dist.Uniform(0.0, 1.2 * v["top"]))),
        MCMCStep("shares", RW(lambda x: dist.Dirichlet(1 + 4 * x))),
        MCMCStep("k", RW(lambda k: dist.DiscreteUniform(k - 2, k + 2))),
        MCMCStep("absent", "hmc"),
    )
    result = upix.infer(nested_bounds(), method=MCMC(regime, chains=32), tolerance=0.02)
    assert_within([result.mean("top"), result.mean("below")], [0.5, 0.25], 0.3 * 0.04)
    assert_within(result.mean("shares"), np.arange(1, 4) / 6, 0.19 * 0.04)
    assert_pmf(result, "k", {k: stats.poisson.pmf(k, 2) for k in range(5)}, 0.02)


def test_an_exact_conditional_is_always_accepted():
    @model
    def conjugate():
        sample("y", dist.Poisson(sample("rate", dist.Gamma(2.0, 1.0))), observed=4)

    kernel = Gibbs(lambda values: {"rate": dist.Gamma(6.0, 2.0)})
    result = upix.infer(conjugate(), method="mcmc", kernel=kernel)
    assert result.slps[0].diagnostics["acceptance"] == 1
    assert_within(result.mean("rate"), 3.0, np.sqrt(1.5) * 0.02)


def propose_with_branch(values):
    sample("top", dist.Normal(0.0, 1.0 if values["top"] > 0.5 else 2.0))


@pytest.mark.parametrize(
    ("site", "kernel", "message"),
    [
        ("top", MH(lambda v: sample("tpo", dist.Normal(0.0, 1.0))), "does not sample 'top'"),
        ("top", MH(propose_with_branch), "cannot branch"),
        ("top", Gibbs(lambda v: {"top": dist.Beta(1, 1), "k": dist.Poisson(1.0)}), "samples 'k'"),
        ("k", RW(lambda k: dist.Normal(k, 1.0)), "'k' must be discrete"),
        ("shares", RW(lambda x: dist.Normal(x, 0.1)), "constrain each other"),
        ("top", Gibbs(), "'top' is continuous"),
        ("k", RW(), "'k' is discrete"),
    ],
)
def test_a_kernel_that_is_incompatible_with_its_sites_raises(site, kernel, message):
    regime = MCMCSteps(MCMCStep(site, kernel), MCMCStep(Complement(site)))
    with pytest.raises((upix.ModelError, ValueError), match=message):
        upix.infer(nested_bounds(), method="mcmc", kernel=regime)


@pytest.mark.parametrize(
    ("create_strategy", "message"),
    [
        (lambda: DHMC(10, 0.1, 0.1), "eps_min < eps_max"),
        (lambda: AGESS(freedom=0), "freedom"),
        (lambda: Tempering(betas=(0.5, 1.0)), "start at 1"),
        (lambda: RW(0.1), "takes a function"),
        (lambda: MCMC(chains=1), "chains"),
        (lambda: MCMCSteps(RW()), "takes MCMCStep"),
        (lambda: MCMCStep(3, "rw"), "Select sites"),
        (lambda: MCMCDCC(nested_bounds(), mcmc_n_chains=0), "mcmc_n_chains"),
        (lambda: MCMCDCC(nested_bounds(), mcmc_chains=4), "Unknown keyword"),
        (lambda: MCMCDCC(nested_bounds(), method="anneal"), "leave one out"),
    ],
)
def test_invalid_settings_raise(create_strategy, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create_strategy()


@model
def random_sum():
    count = 1 + sample("more", dist.Categorical(jnp.array([0.5, 0.5 - 1e-9, 1e-9])))
    parts = sample("parts", dist.Normal(0.0, 1.0).expand((int(count),)))
    sample("total", dist.Normal(parts.sum(), 1.0), observed=2.0)


def test_a_subclass_chooses_a_regime_for_each_slp():
    requested = []

    class Config(MCMCDCC):
        def get_MCMC_inference_regime(self, slp):
            requested.append(slp.pinned["more"])
            return "agess" if slp.pinned["more"] else MCMCSteps(MCMCStep(Variables(), "hmc"))

    result = Config(
        random_sum(),
        init_n_samples=20,
        init_estimate_weight_n_samples=1000,
        mcmc_n_chains=32,
        mcmc_n_samples_per_chain=50,
        estimate_weight_n_samples=2**15,
        parallelisation="serial",
        tolerance=0.02,
    ).run(jax.random.key(0))
    evidences = stats.norm.pdf(2.0, 0, np.sqrt([2, 3]))
    assert_pmf(result, "more", dict(enumerate(evidences / evidences.sum())), 0.02)
    assert len(requested) == len(set(requested))
    assert result.slps[0].posterior.chains == 32
    assert result.slps[0].diagnostics["draws"] == 2**15


def test_max_iterations_ends_a_run_that_has_not_converged():
    config = MCMCDCC(random_sum(), mcmc_n_samples_per_chain=8, max_iterations=1, tolerance=1e-3)
    with pytest.warns(upix.ConvergenceWarning, match="max_iterations=1"):
        assert config.run(0).slps[0].diagnostics["steps"] == 8


@pytest.mark.parametrize("opened_count", [2, 5])
def test_the_evidence_of_unopened_slps_is_estimated_for_a_subclass(opened_count):
    @model
    def shrinking():
        count = int(sample("count", dist.DiscreteUniform(1, 12)))
        sample("y", dist.Normal(sample("x", dist.Normal(count, 0.5))), observed=1.5)

    class FixedSLPs(MCMCDCC):
        def initialise_active_slps(self, active_slps, inactive_slps, rng_key):
            active_slps += [self.registry.follow((count,)) for count in range(1, 1 + opened_count)]

        def update_active_slps(self, active_slps, inactive_slps, rng_key):
            active_slps.clear()

    config = FixedSLPs(shrinking(), mcmc_n_samples_per_chain=128, tolerance=0.03, verbose=0)
    with pytest.warns(upix.ConvergenceWarning) if opened_count == 2 else contextlib.nullcontext():
        result = config.run(0)
    evidences = stats.norm(np.arange(1, 13), np.sqrt(1.25)).pdf(1.5) / 12
    assert result.converged == (opened_count == 5)
    assert_evidence(result, np.log(evidences.sum()))
    assert_within(
        result.unexplored, evidences[opened_count:].sum() / evidences.sum(), result.log_evidence_se
    )


def test_the_traced_backend_draws_from_the_expected_distributions():
    def draw_samples(seed):
        backend = TracedBackend(seed)
        looped = backend.fori_loop(
            4000, lambda i, x, inner: x.at[i].set(inner.uniform()), jnp.zeros(4000)
        )
        return backend.uniform(4000), looped, backend.normal(4000), backend.gamma(0.6, 4000)

    with jax.enable_x64(True):
        drawn = np.array(jax.jit(draw_samples)(np.uint64(0)))
    distributions = stats.uniform, stats.uniform, stats.norm, stats.gamma(0.6)
    assert all(
        stats.kstest(x, distribution.cdf).pvalue > 1e-4
        for x, distribution in zip(drawn, distributions, strict=True)
    )
    assert_within(np.corrcoef(drawn), np.eye(4), 4000**-0.5)
