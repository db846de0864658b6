"""Method "smc" against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import upix
from checks import assert_evidence, assert_within
from closed_forms import KINKED_LOG_EVIDENCES, check_polynomial, create_polynomial, kinked
from upix import dist, model, sample
from upix.api import Meter, Registry, Request, Task
from upix.graph import ancestors
from upix_kernels import HMC
from upix_mcmc import MCMCStep, MCMCSteps, Variables
from upix_smc import SMC, SMCDCC
from upix_smc.paths import create_data_path
from upix_smc.prefix import ObservationSequence

T = np.arange(40) / 32
WAVE = 1 + np.sin(5 * T) + 0.3 * np.random.default_rng(1).standard_normal(40)


@model
def process(count=40):
    length = sample("length", dist.LogNormal(-1.5, 0.5))
    t = T[:count]
    covariance = jnp.exp(-((t[:, None] - t) ** 2) / length) + 0.1 * np.eye(count)
    sample("y", dist.MultivariateNormal(1 + length * t, covariance), observed=WAVE[:count])


def process_log_likelihood(length, count=40):
    t = T[:count]
    covariance = np.exp(-((t[:, None] - t) ** 2) / length) + 0.1 * np.eye(count)
    return stats.multivariate_normal.logpdf(WAVE[:count], 1 + length * t, covariance)


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("smc", "array"),
        (SMC(particles=128, resampling="multinomial"), "array"),
        (SMC(particles=2048, resampling="stratified"), "array"),
        (SMC(temperatures=[0, 0.01, 0.05, 0.2, 1]), "array"),
        (SMC(data_stages=4), "sites"),
        (SMC(data_stages=4), "event"),
        (SMC(data_stages=3), "joint"),
    ],
)
def test_regression_of_unknown_degree(method, layout):
    check_polynomial(upix.infer(create_polynomial(layout), method=method, tolerance=0.03))


@pytest.mark.slow
@pytest.mark.parametrize("particles", [128, 1024])
def test_errors_are_calibrated(particles):
    method, expected = SMC(particles=particles), KINKED_LOG_EVIDENCES
    runs = (upix.infer(kinked(), method=method, tolerance=0.05, seed=s) for s in range(40))
    scores = [(x.log_evidence - expected[x.path]) / x.log_evidence_se for r in runs for x in r.slps]
    assert_within(np.mean(scores), 0, len(scores) ** -0.5)
    assert_within(np.std(scores), 1, (2 * len(scores)) ** -0.5)


def test_a_branch_on_a_continuous_value():
    for slp in upix.infer(kinked(), method=SMC(data_stages=2)).slps:
        assert_within(slp.log_evidence, KINKED_LOG_EVIDENCES[slp.path], slp.log_evidence_se)


def test_a_kernel_with_gradients_moves_each_stage_of_the_data():
    class Config(SMCDCC):
        def get_SMC_rejuvenation_kernel(self, slp):
            return HMC()

    check_polynomial(Config(create_polynomial(), data_stages=3, tolerance=0.05).run(0))


def test_a_regime_moves_the_particles():
    regime = MCMCSteps(MCMCStep(Variables("beta"), "rw"))
    method = SMC(data_stages=2)
    check_polynomial(upix.infer(create_polynomial(), method=method, kernel=regime, tolerance=0.05))


def test_a_named_estimator_gets_the_full_likelihood():
    method = SMC(data_stages=3)
    result = upix.infer(create_polynomial(), method=method, estimator="bridge", tolerance=0.05)
    check_polynomial(result)


def test_given_temperatures_are_the_ones_used():
    run = SMCDCC(create_polynomial(), temperatures=[0.1, 0.5, 1], tolerance=0.2)
    run.run(0)
    for entry in run.standings():
        assert [stage.beta for stage in entry.state.schedule.stages] == [0.1, 0.5, 1]


def test_a_gaussian_process_with_a_mean_agrees_with_quadrature():
    logs = np.linspace(-4.5, 1.5, 121)
    densities = [
        np.exp(process_log_likelihood(np.exp(x))) * stats.norm.pdf(x, -1.5, 0.5) for x in logs
    ]
    result = upix.infer(process(), method=SMC(particles=64, data_stages=3), tolerance=0.05)
    assert_evidence(result, np.log(integrate.simpson(densities, x=logs)))


def test_each_segment_ends_at_the_posterior_of_its_data_prefix():
    with jax.enable_x64(True):
        path = create_data_path(Registry(process()).follow(()), 4, Meter())
        for segment, count in zip(path, (10, 20, 30, 40), strict=True):
            actual = segment.log_density(segment.evaluate(np.array([[-1.0]])))
            expected = stats.norm.logpdf(-1, -1.5, 0.5) + process_log_likelihood(np.exp(-1), count)
            assert actual[0] == pytest.approx(expected)


def test_a_prefix_computes_no_array_of_the_full_size():
    @model
    def logistic():
        logits = np.vander(T, 3) @ sample("beta", dist.Normal(jnp.zeros(3)))
        sample("y", dist.Bernoulli(logits=logits), observed=WAVE > 1)

    with jax.enable_x64(True):
        for bound in (process(), logistic()):
            terms = ObservationSequence(Registry(bound).follow(()).sites[-1]).get_terms(5)
            assert not any(40 in node.shape for node in ancestors([terms]))


def test_a_run_continues_with_more_data():
    run = SMCDCC(create_polynomial(count=20), tolerance=0.03)
    check_polynomial(run.run(0), 20)
    for count in (25, 30):
        run = run.with_data(create_polynomial(count=count))
        check_polynomial(run.run(0), count)
        assert all(entry.state.runs[0].updates == count // 5 - 4 for entry in run.standings())


def test_new_data_may_add_latents():
    @model
    def walk(ys):
        position = 0.0
        for index, y in enumerate(ys):
            position = sample(f"x_{index}", dist.Normal(position, 1.0))
            sample(f"y_{index}", dist.Normal(position, 0.5), observed=y)

    first = SMCDCC(walk(WAVE[:3]), tolerance=0.05)
    first.run(0)
    result = first.with_data(walk(WAVE[:5])).run(0)
    covariance = np.minimum.outer(np.arange(1, 6), np.arange(1, 6)) + 0.25 * np.eye(5)
    assert_evidence(result, stats.multivariate_normal.logpdf(WAVE[:5], cov=covariance))
    assert result.slps[0].diagnostics["updates"] == 1


def test_changed_data_restart_from_the_prior():
    @model
    def ceiling(ys):
        sample("y", dist.Uniform(0, sample("top", dist.Uniform(0, 4))), observed=np.array(ys))

    first = SMCDCC(ceiling([3.0, 1.0]), tolerance=0.05)
    first.run(0)
    result = first.with_data(ceiling([1.0, 1.0])).run(0)
    assert_evidence(result, np.log((1 - 1 / 4) / 4))
    assert result.slps[0].diagnostics["updates"] == 0


def test_with_data_requires_a_finished_run():
    with pytest.raises(ValueError, match="Call run"):
        SMCDCC(create_polynomial()).with_data(create_polynomial())


@pytest.mark.parametrize(
    "options",
    [
        {"particles": 3},
        {"islands": 1},
        {"data_stages": 0},
        {"resampling": "residual"},
        {"temperatures": [0.5, 0.2, 1]},
        {"temperatures": [0.5]},
    ],
)
def test_invalid_options_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SMC(**options)


def test_a_pilot_below_the_evidence_threshold_is_cheaper_and_its_schedule_is_reused():
    slp, method = Registry(process()).follow(()), SMC(data_stages=2)
    full, screened = (
        Task(method, slp, None, Request((0,), 0.01, log_evidence_threshold=threshold))()
        for threshold in (-np.inf, np.inf)
    )
    assert screened.estimate.log_evidence == full.estimate.log_evidence
    assert screened.estimate.effort < full.estimate.effort
    continued = Task(method, slp, screened.state, Request((1,), 0.01))()
    assert continued.state.schedule is screened.state.schedule
    assert continued.estimate.log_upper_bound is None
