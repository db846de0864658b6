"""Chains that move between SLPs by the user's involutions and kernels."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from parallel.subjects import interrupt_after
from upix import ConvergenceWarning, ModelError, dist, model, sample
from upix.api import Registry, Request
from upix.executors import Processes
from upix_jumps import RJMCMC, RJMCMCDCC, Involution
from upix_jumps.involutive import InvolutiveChains, sampler
from upix_jumps.involutive.diagnostics import count_round_trips
from upix_jumps.involutive.history import History
from upix_jumps.involutive.traces import resample_classes
from upix_kernels import Gibbs
from upix_mcmc import MCMCStep, MCMCSteps


@model
def total():
    """For k = 0 the SLP has no latent."""
    k = int(sample("k", dist.DiscreteUniform(0, 2)))
    terms = sample("x", dist.Normal(jnp.zeros(k), 1.0)) if k else jnp.zeros(0)
    sample("y", dist.Normal(terms.sum(), 1.0), observed=2.0)


def compute_log_evidences():
    return stats.norm.logpdf(2.0, 0, np.sqrt([1, 2, 3])) - np.log(3)


def draw_birth(trace):
    if sample("grows", dist.Bernoulli(0.5)):
        sample("u", dist.Normal(0.5, 1.0))


def add_or_remove(trace, drawn):
    k, x = trace["k"], trace.get("x", jnp.zeros(0))
    if drawn["grows"]:
        return {"k": k + 1, "x": jnp.append(x, drawn["u"])}, {"grows": 0}
    if k == 0:
        return trace, drawn
    return {"k": k - 1, "x": x[:-1]}, {"grows": 1, "u": x[-1]}


BIRTH_DEATH = Involution(draw_birth, add_or_remove)


def assert_weights(result, expected):
    """Compare the SLPs' weights with `expected`, by path, and return the z-scores."""
    assert not result.shortfalls
    slps = sorted(result.slps, key=lambda slp: slp.path)
    weights, errors = np.array([(slp.weight, slp.weight_se) for slp in slps]).T
    assert_within(weights, expected, errors)
    return (weights - expected) / errors


def test_weights_draws_and_evidence_match_the_closed_form():
    log_evidences, z_scores = compute_log_evidences(), []
    for seed in range(3):
        result = upix.infer(total(), method=RJMCMC([BIRTH_DEATH]), tolerance=0.02, seed=seed)
        z_scores.append(assert_weights(result, special.softmax(log_evidences)))
        assert_evidence(result, special.logsumexp(log_evidences))
        diagnostics = result.slps[0].diagnostics
        assert diagnostics["r_hat"] <= 1.1
        assert diagnostics["round_trips"] > 100
        assert 0.2 < diagnostics["jump_rate"] < 1
        (slp,) = (slp for slp in result.slps if slp.path == (1,))
        standard_error = np.sqrt(0.5 / slp.diagnostics["effective_size"])
        assert_within(slp.posterior.values["x"].mean(), 1.0, standard_error)
    assert_within(np.mean(z_scores, axis=0), 0.0, 1 / np.sqrt(len(z_scores)))


def test_each_slp_gets_its_regime_and_an_estimator_gives_the_evidence():
    used_counts = set()

    def get_conditional(values):
        used_counts.add(k := values["k"])
        precision = jnp.eye(k) + 1.0
        return dist.MultivariateNormal(jnp.full(k, 2 / (k + 1)), precision_matrix=precision)

    class Config(RJMCMCDCC):
        def get_MCMC_inference_regime(self, slp):
            return MCMCSteps(MCMCStep("x", Gibbs(get_conditional))) if slp.path == (2,) else None

    options = {"mcmc_n_chains": 8, "mcmc_n_samples_per_chain": 1500, "estimator": "bridge"}
    result = Config(total(), moves=[BIRTH_DEATH], verbose=0, tolerance=0.05, **options).run(0)
    assert used_counts == {2}
    diagnostics = result.slps[0].diagnostics
    assert diagnostics["chains"] * diagnostics["steps"] >= 8 * 1500
    assert_weights(result, special.softmax(compute_log_evidences()))
    assert_evidence(result, special.logsumexp(compute_log_evidences()))


def test_a_rare_slp_that_no_move_reaches_is_weighted_directly():
    @model
    def with_outlier():
        if sample("rare", dist.Bernoulli(1e-7)):
            sample("y", dist.Normal(sample("x", dist.Normal(0.0, 4.0)), 1.0), observed=6.0)
        else:
            sample("y", dist.Normal(0.0, 1.0), observed=6.0)

    identity = Involution(lambda trace: None, lambda trace, drawn: (trace, drawn))
    result = upix.infer(with_outlier(), method=RJMCMC([identity]), tolerance=0.03)
    log_evidences = np.log([1 - 1e-7, 1e-7]) + stats.norm.logpdf(6.0, 0, np.sqrt([1, 17]))
    assert_weights(result, special.softmax(log_evidences))
    assert_evidence(result, special.logsumexp(log_evidences))
    assert "2 classes of SLPs unconnected" in result.slps[0].doubts[0]


def test_chains_that_never_mix_end_unconverged(monkeypatch):
    @model
    def single():
        sample("x", dist.Normal(0.0, 1.0))

    monkeypatch.setattr(sampler, "_MAX_AUTOCORRELATION_TIME", 32)
    reflection = Involution(lambda trace: None, lambda trace, drawn: ({"x": -trace["x"]}, {}))
    with pytest.warns(ConvergenceWarning, match="chains disagree"):
        result = upix.infer(single(), method=RJMCMC([reflection]), kernel=reflection)
    assert not result.converged


def test_an_invalid_move_is_an_error():
    def remove_first(trace, drawn):
        new, reverse_draws = add_or_remove(trace, drawn)
        return (
            new if drawn["grows"] or not trace["k"] else new | {"x": trace["x"][1:]}
        ), reverse_draws

    with pytest.raises(ModelError, match="not its own inverse"):
        upix.infer(total(), method=RJMCMC([Involution(draw_birth, remove_first)]))


def test_a_call_is_pure_and_uses_the_starting_points():
    @model
    def far():
        sample("x", dist.Normal(jnp.zeros(sample("k", dist.Poisson(0.01)) + 1), 1.0))

    chains = InvolutiveChains([BIRTH_DEATH], chains=32)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        slp = Registry(far()).follow((1,))
        state, _ = chains.sample(slp, None, Request((0,), 0.1, context=[({"k": 9}, 1.0)]))
        assert "k=9" in [group.label for group in chains.get_traces(slp, state).groups]
        slp = Registry(total()).follow((1,))
        state, _ = chains.sample(slp, None, Request((0,), 0.1))
        state, _ = chains.sample(slp, state, Request((1,), 0.1))
        saved = pickle.dumps(state)
        first, second = (
            chains.sample(slp, x, Request((2,), 0.1))[0] for x in (state, pickle.loads(saved))
        )
    assert pickle.dumps(state) == saved
    assert first.population.jump_count > 0
    np.testing.assert_array_equal(first.history.position, second.history.position)


@pytest.mark.parametrize("seed", range(10))
def test_resampled_classes_have_their_weights(seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.concatenate([np.arange(3), rng.integers(3, size=37)]))
    weights = rng.dirichlet(np.full(3, 0.5))
    slp_indexes = np.repeat(labels[:, None], 20, axis=1)
    window = History(slp_indexes, np.zeros((40, 20)), np.zeros((40, 20, 1)))
    resampled = resample_classes(window, labels, dict(enumerate(weights)))
    counts = np.bincount(resampled.slp_index.ravel(), minlength=3)
    np.testing.assert_allclose(counts, 800 * weights, atol=1.0)


def test_round_trips_go_between_the_outer_quantiles():
    assert count_round_trips(np.array([[0, 1, 2, 1, 0, 1, 0, 2], [1, 2, 1, 2, 0, 2, 0, 2]])) == 3


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"moves": [add_or_remove]}, TypeError, "moves must be"),
        ({"moves": [BIRTH_DEATH], "chains": 4}, ValueError, "chains must be"),
        ({"moves": [BIRTH_DEATH], "sweeps": -1}, ValueError, "sweeps must be"),
    ],
)
def test_invalid_options_are_errors(options, error, pattern):
    with pytest.raises(error, match=pattern):
        RJMCMC(**options)


def test_a_jump_into_a_path_that_fails_is_an_error():
    """No prior run has k = 6, but the data lead there."""

    @model
    def failing():
        k = int(sample("k", dist.Poisson(0.01)))
        terms = sample("x", dist.Normal(jnp.zeros(k), 1.0)) if k else jnp.zeros(0)
        sample("y", dist.Normal(terms.sum() + 3 * range(6)[k], 1.0), observed=30.0)

    with pytest.raises(ModelError, match="out of range"):
        upix.infer(failing(), method=RJMCMC([BIRTH_DEATH]), tolerance=0.1)


def test_executors_and_a_resumed_run_give_the_same_answer(tmp_path):
    def run_chains(**options):
        result = upix.infer(total(), method=RJMCMC([BIRTH_DEATH]), tolerance=0.05, **options)
        return result.pmf("k"), result.log_evidence, result.slp("k=2").draws("x")[0].tolist()

    expected, path = run_chains(executor="serial"), tmp_path / "run.upix"
    with pytest.raises(KeyboardInterrupt):
        run_chains(checkpoint=path, executor=interrupt_after(3))
    assert run_chains(checkpoint=path, executor=Processes(1)) == expected
