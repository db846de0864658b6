"""Moves written as involutions: their Jacobians, their checks, and their use as kernels."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import upix
from checks import assert_pmf, assert_within
from upix import ModelError, dist, model, sample
from upix.api import HostBackend, Meter, Registry, Target, create_generator, draw_prior
from upix_jumps import RJMCMC, Involution


@model
def shares():
    k = sample("k", dist.DiscreteUniform(1, 3))
    sample("w", dist.Dirichlet(jnp.full(k, 2.0)))


def draw_auxiliary(trace):
    if sample("grows", dist.Bernoulli(0.5)):
        sample("u", dist.Beta(2.0, 2.0))


def halve_last(trace, drawn):
    k, w = trace["k"], trace["w"]
    if drawn["grows"]:
        parts = w[-1] * jnp.stack([drawn["u"], 1 - drawn["u"]])
        return {"k": k + 1, "w": jnp.concatenate([w[:-1], parts])}, {"grows": 0}
    if k == 1:
        return trace, drawn
    total = w[-2] + w[-1]
    return {"k": k - 1, "w": jnp.append(w[:-2], total)}, {"grows": 1, "u": w[-2] / total}


def compute_log_ratios(
    function, auxiliary=draw_auxiliary, program=shares, path=(2,), draw_count=64
):
    """Return the log acceptance ratios of proposals from `draw_count` prior draws, by new path."""
    log_ratios = defaultdict(lambda: np.full(draw_count, -np.inf))
    with jax.enable_x64(True), np.errstate(all="ignore"):
        slp, rng = Registry(program()).follow(path), create_generator(0)
        start = slp.space.unconstrain(draw_prior(slp.latents, draw_count, rng))
        log_densities = sum(slp.densities.joint(start))
        proposals = Involution(auxiliary, function).propose(slp, start, Meter().run, rng)
        for other, indexes, position, log_correction in proposals:
            log_density = sum(other.densities.joint(position))
            log_ratios[other.path][indexes] = log_density - log_densities[indexes] + log_correction
    return log_ratios


def test_two_moves_on_a_simplex_recover_the_prior():
    move = Involution(draw_auxiliary, halve_last)
    result = upix.infer(shares(), method=RJMCMC([move, move], reference=False))
    assert_pmf(result, "k", dict.fromkeys([1, 2, 3], 1 / 3))
    assert max(slp.diagnostics.get("jump_rate", 0) for slp in result.slps) > 0.2


def test_the_mean_ratio_is_the_ratio_of_evidences():
    ratios = np.exp(compute_log_ratios(halve_last, draw_count=20_000)[3,])
    # The evidences are equal, and half of the proposals from k = 3 lead back.
    assert_within(ratios.mean(), 0.5, ratios.std() / np.sqrt(len(ratios)))


def test_the_jacobian_of_a_correlation_factor():
    @model
    def either():
        if sample("matrix", dist.Bernoulli(0.5)):
            sample("factor", dist.LKJCholesky(2, 1.0))
        else:
            sample("r", dist.Uniform(-1.0, 1.0))

    def convert(trace, drawn):
        if trace["matrix"]:
            return {"matrix": 0, "r": trace["factor"][1, 0]}, {}
        r = trace["r"]
        return {"matrix": 1, "factor": jnp.array([[1.0, 0.0], [r, jnp.sqrt(1 - r**2)]])}, {}

    # Under both priors the correlation is uniform.
    log_ratios = compute_log_ratios(convert, lambda trace: None, either, (0,))[1,]
    np.testing.assert_allclose(log_ratios, 0.0, atol=1e-8)


def corrupt_move(edit):
    def apply_corrupted(trace, drawn):
        new, reverse_draws = halve_last(trace, drawn)
        return edit(dict(new), dict(reverse_draws))

    return apply_corrupted


@pytest.mark.parametrize(
    ("edit", "pattern"),
    [
        (lambda t, a: (t | {"w": t["w"][::-1]}, a), "not its own inverse.* address 'w'"),
        (lambda t, a: (t, a | {"u": a["u"] ** 2} if "u" in a else a), "not its own inverse"),
        (lambda t, a: (t | {"k": 2}, a), "trace address 'w', which needs shape"),
        (lambda t, a: (t, {"grows": a["grows"]}), "nothing for auxiliary address 'u'"),
        (lambda t, a: (t | {"v": 1.0}, a), "trace address 'v'"),
        (lambda t, a: (t, a | {"grows": 0}), "continuous numbers|address 'u'"),
        (lambda t, a: t, "two dicts"),
    ],
)
def test_an_invalid_move_names_the_invalid_address(edit, pattern):
    with pytest.raises(ModelError, match=pattern):
        compute_log_ratios(corrupt_move(edit))


def test_dimensions_are_counted():
    def draw_noise(trace):
        sample("u", dist.Normal(jnp.zeros(1 + (trace["k"] == 2))))

    def swap(trace, drawn):
        k = 3 - trace["k"]
        return {"k": k, "w": jnp.ones(k) / k}, {"u": jnp.zeros(k)}

    with pytest.raises(ModelError, match=r"takes 3 continuous numbers .* to 1"):
        compute_log_ratios(swap, draw_noise)


def test_an_involution_is_a_kernel():
    @model
    def scaled():
        sample("y", dist.Poisson(sample("rate", dist.Gamma(2.0, 1.0))), observed=5)

    kernel = Involution(
        lambda trace: sample("u", dist.LogNormal(0.0, 0.7)),
        lambda trace, drawn: ({"rate": trace["rate"] * drawn["u"]}, {"u": 1 / drawn["u"]}),
    )
    with jax.enable_x64(True):
        target = Target.of(Registry(scaled()).follow(()), Meter())
        particles, backend = target.evaluate(np.zeros((2000, 1))), HostBackend(create_generator(0))
        for _ in range(60):
            particles, _, _ = kernel.step(target, particles, (), backend, 0.0)
    assert_within(np.exp(particles.position).mean(), 3.5, np.sqrt(1.75 / 2000))
    result = upix.infer(scaled(), method="mcmc", kernel=kernel, tolerance=0.03)
    assert_within(result.mean("rate"), 3.5, np.sqrt(1.75) * 0.06)


@model
def signed():
    x = sample("x", dist.Uniform(-1.0, 2.0))
    sample("n", dist.Poisson(3.0))
    sample("y", dist.Normal(1.0 if x > 0 else 3.0, 1.0), observed=0.0)


def draw_shift(trace):
    sample("shift", dist.Normal(0.0, 1.0))


def create_shift(count_offset):
    def shift_trace(trace, drawn):
        new = {"x": trace["x"] + drawn["shift"], "n": trace["n"] + count_offset}
        return new, {"shift": -drawn["shift"]}

    return shift_trace


@pytest.mark.parametrize("seed", range(3))
def test_sampled_values_route_proposals_to_their_slps(seed):
    with jax.enable_x64(True), np.errstate(all="ignore"):
        slp, rng = Registry(signed()).follow((1,)), create_generator(seed)
        x = rng.uniform(0.0, 2.0, 2000)
        start = slp.space.unconstrain({"x": x, "n": rng.poisson(3.0, len(x))})
        move, counts = Involution(draw_shift, create_shift(0.0)), {}
        for other, indexes, end, log_correction in move.propose(slp, start, Meter().run, rng):
            assert ((other.space.constrain(end)["x"] > 0) == other.path[0]).all()
            change = sum(other.densities.joint(end)) - sum(slp.densities.joint(start[indexes]))
            np.testing.assert_allclose(change + log_correction, 4 * (other.path[0] - 1), atol=1e-8)
            counts[other.path] = len(indexes)
    expected = np.diff(stats.norm.cdf(np.c_[[-1.0, 0.0, 2.0]] - x), axis=0).sum(axis=1)
    assert_within([counts[0,], counts[1,]], expected, np.sqrt(expected))


def test_a_fraction_for_a_discrete_site_is_an_error():
    with pytest.raises(ModelError, match="fraction for discrete trace address 'n'"):
        compute_log_ratios(create_shift(0.5), draw_shift, signed, (1,))
