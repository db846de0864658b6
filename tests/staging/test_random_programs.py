"""Generated programs: the staged density is that of plain Python, and each trace is in one SLP."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import upix
from upix.api import Registry, run_with_values

LEAVES = "normal bounded array matrix observe factor switch round max"
FORMS = "then if coin both threshold for while until recurse tree"
programs = st.recursive(
    st.sampled_from(LEAVES.split()),
    lambda inner: st.tuples(st.sampled_from(FORMS.split()), inner, inner),
    max_leaves=6,
)


def interpret(program, x, name, sampler):
    """Run `program` on the running value `x`, with `sampler` giving the values of sites."""
    match program:
        case "normal":
            return sampler.sample(name, "normal", x / 2, 1.0)
        case "bounded":
            return sampler.sample(name, "uniform", x - 1, x + 0.5)
        case "array":
            size = sampler.sample(name + "n", "poisson", 1.0)
            return x + sampler.sample(name, "normal", sampler.xp.zeros(size + 1), 1.0).mean()
        case "matrix":
            shape = 1 + sampler.sample(name + "r", "poisson", 0.5), 1 + int(x > 0)
            return x + sampler.sample(name, "normal", sampler.xp.full(shape, x / 4), 1.0)[-1].max()
        case "factor":
            sampler.factor(name, -abs(x))
            return x
        case "max":
            return max(x, sampler.sample(name, "normal", 0.0, 1.0))
        case "observe":
            sampler.sample(name, "normal", x, 2.0, observed=0.3)
            return x
        case "switch":
            return x + sampler.sample(name, "poisson", 0.7) / 3
        case "round":
            return x + [0.1, -0.2, 0.3][int(x) % 3]
        case ("then", first, second):
            return interpret(second, interpret(first, x, name + "a", sampler), name + "b", sampler)
        case ("if" | "coin" as kind, first, second):
            chosen = x > 0 if kind == "if" else sampler.sample(name, "poisson", 0.7)
            return interpret(first if chosen else second, x, name + "c", sampler)
        case ("both", first, second):
            chosen = (x < 0.5 and sampler.sample(name, "bernoulli", 0.6)) or x < -1
            return interpret(first if chosen else second, x, name + "c", sampler)
        case ("threshold", first, second):
            chosen = sampler.sample(name, "poisson", 0.5 + abs(x) / (1 + abs(x))) > x
            return interpret(first if chosen else second, x, name + "c", sampler)
        case ("until", body, _):
            iteration = 0
            while abs(x) < 0.6 and iteration < 3:
                x, iteration = (
                    interpret(body, x, f"{name}{iteration}.", sampler) + 0.2,
                    iteration + 1,
                )
            return x
        case ("tree", leaf, _):
            if sampler.sample(name, "bernoulli", 0.25):
                return sum(interpret(program, x, name + side, sampler) for side in "lr") / 2
            return interpret(leaf, x, name + "d", sampler)
        case ("for", body, _):
            for iteration in range(sampler.sample(name, "poisson", 1.0)):
                x = interpret(body, x, f"{name}{iteration}.", sampler)
            return x
        case ("while", body, _):
            iteration = 0
            while sampler.sample(f"{name}w{iteration}", "normal", 0.0, 1.0) > 0.3 + 0 * x:
                x, iteration = interpret(body, x, f"{name}{iteration}.", sampler), iteration + 1
            return x
        case ("recurse", body, _):
            if sampler.sample(name, "uniform", 0.0, 1.0) < 0.3:
                x = interpret(program, x, name + "r", sampler)
            return interpret(body, x, name + "d", sampler)


class UpixSampler:
    xp = jnp

    def sample(self, name, family, *parameters, observed=None):
        return upix.sample(name, getattr(upix.dist, family.title())(*parameters), observed)

    def factor(self, name, log_weight):
        upix.factor(name, log_weight)


def get_type(value):
    """One name may be a count on one path, and an array of reals on another."""
    return np.shape(value), np.asarray(value).dtype.kind


class ScipySampler:
    """Draws each latent with SciPy, unless `given` has a value for it."""

    xp = np

    def __init__(self, program, rng, given=()):
        self.rng, self.given, self.trace, self.log_density = rng, dict(given), {}, 0.0
        interpret(program, 0.0, "", self)

    def sample(self, name, family, a, b=None, observed=None):
        if b is None:
            distribution = getattr(stats, family)(a)
        else:
            distribution = stats.uniform(a, b - a) if family == "uniform" else stats.norm(a, b)
        value = observed
        if observed is None:
            value = distribution.rvs(np.shape(a), random_state=self.rng)
            given_value = self.given.get(name, value)
            value = self.trace[name] = (
                given_value if get_type(given_value) == get_type(value) else value
            )
        self.log_density += np.sum(
            distribution.logpmf(value) if b is None else distribution.logpdf(value)
        )
        return value

    def factor(self, name, log_weight):
        self.log_density += log_weight


def compute_staged_log_density(slp, trace, compiled=False):
    values = {name: np.asarray(value)[None] for name, value in trace.items()}
    position = slp.space.unconstrain(values)
    log_prior, log_likelihood = slp.densities.joint(position, compiled=compiled)
    return (log_prior + log_likelihood - slp.space.log_jacobian(position)[0])[0]


def check_program(program, compiled=False):
    program, rng = ("then", "normal", program), np.random.default_rng(0)
    registry = Registry(upix.model(interpret)(program, 0.0, "", UpixSampler()))
    runs = [ScipySampler(program, rng, run_with_values(registry, {}, rng)[1]) for _ in range(2)]
    runs += [ScipySampler(program, rng) for _ in range(2)]
    # With only the first value negated, a run often has the same sites and takes another path.
    perturbed = [
        ScipySampler(program, rng, run.trace | {"a": -run.trace["a"]}) for run in runs[1:3]
    ]
    runs += [run for run in perturbed if run.log_density > -np.inf]
    matches = [run_with_values(registry, run.trace, None) for run in runs]
    for run, (slp, latents) in zip(runs, matches, strict=True):
        assert latents.keys() | slp.pinned.keys() == run.trace.keys()
        assert [other for other in registry.slps() if other.path_indicator(run.trace)] == [slp]
        assert compute_staged_log_density(slp, run.trace) == pytest.approx(run.log_density)
        for other in {other for other, _ in matches} - {slp}:
            same_sites = other.pinned == slp.pinned and other.space.slices == slp.space.slices
            if same_sites and all(
                (s.value.shape, s.value.dtype.kind) == get_type(latents[s.name])
                for s in other.latents
            ):
                assert compute_staged_log_density(other, run.trace) == -np.inf
    if compiled:
        assert compute_staged_log_density(slp, run.trace, True) == pytest.approx(run.log_density)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(programs)
def test_staging_agrees_with_plain_python(program):
    check_program(program)


@pytest.mark.slow
@settings(max_examples=400, deadline=None, derandomize=True)
@given(programs)
def test_compiled_densities_agree_with_plain_python(program):
    check_program(program, compiled=True)
