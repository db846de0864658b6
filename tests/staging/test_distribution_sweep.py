"""Every class in `numpyro.distributions`, as a latent and as data, against NumPyro itself."""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import stats

import upix
from checks import assert_within
from staging.families import FAMILIES, VALUES
from upix import ModelError, dist
from upix.api import Registry, create_generator, draw_prior
from upix.graph import evaluate

PARAMETER = 1.3
MASK, SCALE = np.array([True, False, True]), np.array([0.5, 2.0, 3.0])
#: A latent of these families is refused once the density reads it, with this in the message.
REFUSED_LATENTS = {
    "ImproperUniform": "improper",
    "IntervalCensoredDistribution": "censored",
    "LeftCensoredDistribution": "censored",
    "RightCensoredDistribution": "censored",
}
UNUSABLE_LATENTS = {"GaussianCopulaBeta": "tensorflow", "ProjectedNormal": "cannot be mapped"}
#: A latent of these families is no site of its own, and is tested in test_supports.py.
COMPOSED_LATENTS = {"Delta", "HurdleGamma", "HurdleLogNormal", "Unit"}


pytestmark = pytest.mark.usefixtures("x64")


def test_every_class_is_in_the_sweep():
    classes = {
        name
        for name, value in vars(dist).items()
        if inspect.isclass(value) and issubclass(value, dist.Distribution)
    }
    assert classes - {"Distribution"} == set(FAMILIES)


@functools.cache
def get_values(family):
    def create_values():
        distribution = FAMILIES[family](PARAMETER)
        if distribution.is_discrete:
            return np.array([0, 1, 1] if "Bernoulli" in family else [0, 1, 2])
        bijection = dist.biject_to(distribution.support)
        shape = bijection.inverse_shape((3, *distribution.event_shape))
        return bijection(np.random.default_rng(0).uniform(-1, 1, shape))

    return VALUES[family] if family in VALUES else np.asarray(compile_quickly(create_values)())


def compile_quickly(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def under(*create_handlers):
    def sample_site(distribution, data):
        with contextlib.ExitStack() as stack:
            for create_handler in create_handlers:
                stack.enter_context(create_handler())
            return numpyro.sample("x", distribution.expand([3]), obs=data)

    return sample_site


def sample_conditioned(handler, distribution, data):
    with handler(data={} if data is None else {"x": data}):
        return numpyro.sample("x", distribution.expand([3]))


def sample_in_scan(distribution, data):
    with handlers.mask(mask=MASK), handlers.scale(scale=SCALE):
        return scan(lambda _, x: (None, numpyro.sample("x", distribution, obs=x)), None, data, 3)[1]


def sample_with_masked_event(distribution, data):
    return numpyro.sample("x", distribution.expand([3]).mask(MASK).to_event(1), obs=data)


SITES = {
    "plate": under(lambda: numpyro.plate("rows", 3)),
    "mask": under(lambda: handlers.mask(mask=MASK)),
    "scalar mask": under(lambda: handlers.mask(mask=np.array(False))),
    "masked event": sample_with_masked_event,
    "scale": under(lambda: handlers.scale(scale=SCALE)),
    "wide scale": under(lambda: handlers.scale(scale=np.outer([1.0, 2.0], SCALE))),
    "mask and scale": under(lambda: handlers.mask(mask=MASK), lambda: handlers.scale(scale=SCALE)),
    "scope": under(lambda: handlers.scope(prefix="outer"), lambda: handlers.seed(rng_seed=0)),
    "condition": functools.partial(sample_conditioned, handlers.condition),
    "substitute": functools.partial(sample_conditioned, handlers.substitute),
    "scan": sample_in_scan,
}


def program(family, site, data):
    a = numpyro.sample("a", dist.Exponential(1.0))
    x = SITES[site](FAMILIES[family](a), data)
    numpyro.factor("read", jnp.sum(jnp.arctan(1.0 * x)))


def compute_log_joint(slp, values):
    known = {site.value: np.asarray(values[site.name])[..., None] for site in slp.latents}
    return sum(term.sum() for term in evaluate([site.log_prob for site in slp.sites], known))


def compute_expected(family):
    """Return NumPyro's log density under each handler, whether or not the value is observed."""
    x = get_values(family)

    def compute(a):
        sites = SITES.keys() - {"scan"}
        totals = {site: log_density(program, (family, site, x), {}, {"a": a})[0] for site in sites}
        # NumPyro's `scan` cannot stack every family. It is compared in test_control_flow.py.
        return totals | {"scan": totals["mask and scale"]}

    return compile_quickly(compute)(PARAMETER)


def stage(*arguments):
    slp = Registry(upix.Model(program, arguments)).follow(())
    if slp.failure:
        raise slp.failure
    return slp


SLOW_FAMILIES = {
    "BetaNegativeBinomial",
    "GaussianCopula",
    "GaussianCopulaBeta",
    "SineBivariateVonMises",
}


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW_FAMILIES)) for x in sorted(FAMILIES)],
)
def test_log_density_equals_numpyros_under_each_handler(family, monkeypatch):
    x = get_values(family)
    values = {"a": PARAMETER, "x": x, "outer/x": x} | {f"x[{i}]": x[i] for i in range(3)}

    def repeat_value(site, known, draw_count, rng):
        value = np.asarray(values[site.name])
        value = value[..., 0] if value.ndim > len(site.value.shape) else value
        return np.repeat(value[..., None], draw_count, -1).astype(site.value.dtype)

    # Staging a masked latent draws from its prior, which compiles a sampler for each handler.
    monkeypatch.setattr("upix.slp.masks.draw_site", repeat_value)
    for site, total in compute_expected(family).items():
        expected = pytest.approx(float(total), rel=1e-7)
        assert compute_log_joint(stage(family, site, x), values) == expected, f"data, {site}"
        if family in REFUSED_LATENTS:
            with pytest.raises(ModelError, match=f"'.*x.*{REFUSED_LATENTS[family]}"):
                stage(family, site, None)
        elif family not in COMPOSED_LATENTS:
            actual = compute_log_joint(stage(family, site, None), values)
            assert actual == expected, f"latent, {site}"


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {*REFUSED_LATENTS} - COMPOSED_LATENTS))
def test_prior_draws_follow_the_density_of_the_position(family):
    """E[q / p] over draws from p is one for any q, unless p has lost mass or a Jacobian."""
    model = upix.Model(lambda: numpyro.sample("x", FAMILIES[family](PARAMETER)))
    slp, count = Registry(model).follow(()), 1000
    if reason := UNUSABLE_LATENTS.get(family):
        with pytest.raises(ModelError, match=f"'x'.*{reason}"):
            slp.space.unconstrain(draw_prior(slp.latents, count, create_generator(0)))
        return
    positions = slp.space.unconstrain(draw_prior(slp.latents, 2 * count, create_generator(0)))
    fitted, positions = positions[:count], positions[count:]
    log_prior, _ = slp.densities.joint(positions)
    if slp.latents[0].is_discrete:
        probability = np.exp(log_prior[0])
        frequency = (fitted == positions[0]).all(1).mean()
        assert_within(frequency, probability, np.sqrt(probability * (1 - probability) / count))
        return
    widths = stats.iqr(fitted, axis=0) / 1.35
    covariance = np.atleast_2d(np.corrcoef(fitted.T)) * np.outer(widths, widths) / 2
    log_proposal = stats.multivariate_normal(np.median(fitted, 0), covariance).logpdf(positions)
    ratios = np.exp(log_proposal - log_prior)
    assert_within(ratios.mean(), 1.0, ratios.std() / np.sqrt(count))
    assert ratios.std() < 4
