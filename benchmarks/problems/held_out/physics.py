"""Astronomy and radiocarbon dating."""

import functools

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import log_integral, problem
from problems.quadrature import integrate_box
from upix import deterministic, dist, factor, model, sample


def create_mass_function():
    """Cloud masses follow a power law that is unbounded, truncated, or broken at some mass."""
    masses = (1 - np.random.default_rng(106).uniform(size=80) * (1 - 40**-0.9)) ** (-1 / 0.9)

    def compute_broken_log_density(slope, steepening, log_break, xp):
        excess = xp.maximum(np.log(masses) - log_break, 0)
        tail = xp.exp(-slope * log_break)
        normalizer = (1 - tail) / slope + tail / (slope + steepening)
        return -(slope + 1) * np.log(masses) - steepening * excess - xp.log(normalizer)

    @model
    def survey():
        form = sample("form", dist.Categorical(jnp.ones(3) / 3))
        slope = sample("slope", dist.Uniform(0.2, 2.5))
        if form == 0:
            sample("masses", dist.Pareto(1.0, slope), observed=masses)
        elif form == 1:
            upper = sample("upper", dist.LogUniform(2.0, 1000.0))
            sample("masses", dist.DoublyTruncatedPowerLaw(-slope - 1, 1.0, upper), observed=masses)
        else:
            log_break = jnp.log(sample("break", dist.LogUniform(2.0, 100.0)))
            steepening = sample("steepening", dist.Uniform(0, 3))
            factor("masses", compute_broken_log_density(slope, steepening, log_break, jnp).sum())

    def truncated(slope, log_upper=np.inf):
        normalizer = -np.expm1(-slope * log_upper) / slope
        return (-(slope + 1) * np.log(masses) - np.log(normalizer),)

    def broken(*parameters):
        return (compute_broken_log_density(*parameters, np),)

    slopes = (0.2, 2.5)
    joint = [
        integrate_box(truncated, [slopes], 100),
        integrate_box(truncated, [slopes, np.log([masses.max(), 1000])], 100) - np.log(np.log(500)),
        integrate_box(broken, [slopes, (0, 3), np.log([2, 100])], 130) - np.log(3 * np.log(50)),
    ]
    return problem(survey(), "form", joint - np.log(3 * 2.3))


def create_stellar_stage():
    """A dwarf, a subgiant or a giant? The stage is a guard on the star's mass and age."""
    magnitude, parallax, colour = 11.0, 1.6, 0.78

    def compute_lifetime(mass):
        return 10 * mass**-2.5

    def predict_photometry(stage, mass, phase, distance, xp):
        """`phase` is the age in units of the main-sequence lifetime."""
        absolute, colour = 4.8 - 8.75 * xp.log10(mass), 0.65 - 1.2 * xp.log10(mass)
        if stage == 0:
            absolute -= 0.6 * phase
        elif stage == 1:
            absolute, colour = absolute - 0.8, colour + 4 * (phase - 1)
        else:
            absolute, colour = absolute - 0.8 - 20 * (phase - 1.1), colour + 0.4
        return absolute + 5 * xp.log10(distance) + 10, colour

    @model
    def star():
        mass, age = sample("mass", dist.LogNormal(0, 0.4)), sample("age", dist.Uniform(0, 12))
        distance = sample("distance", dist.Gamma(3.0, 2.5))
        phase = age / compute_lifetime(mass)
        if phase > 1.3:
            factor("remnant", -jnp.inf)
            return
        stage = 0 if phase < 1 else 1 if phase < 1.1 else 2
        brightness, redness = predict_photometry(stage, mass, phase, distance, jnp)
        sample("magnitude", dist.Normal(brightness, 0.15), observed=magnitude)
        sample("colour", dist.Normal(redness, 0.1), observed=colour)
        sample("parallax", dist.Normal(1 / distance, 0.5), observed=parallax)
        deterministic("stage", stage)

    def log_density(stage, phase, log_mass_fraction, residual):
        # The age limit bounds the mass below. The magnitude's residual replaces the distance.
        low = np.maximum(np.log(phase / 1.2) / 2.5, -1.5)
        log_mass = low + (1.6 - low) * log_mass_fraction
        mass = np.exp(log_mass)
        brightness, redness = predict_photometry(stage, mass, phase, 1.0, np)
        distance = 10 ** ((magnitude + residual - brightness) / 5)
        return (
            np.log((1.6 - low) * compute_lifetime(mass) / 12 * distance * np.log(10) / 5),
            stats.norm.logpdf(log_mass, 0, 0.4) + stats.gamma.logpdf(distance, 3, scale=0.4),
            stats.norm.logpdf(residual, 0, 0.15) + stats.norm.logpdf(colour, redness, 0.1),
            stats.norm.logpdf(parallax, 1 / distance, 0.5),
        )

    joint = [
        integrate_box(functools.partial(log_density, stage), [phases, (0, 1), (-0.9, 0.9)], 60)
        for stage, phases in enumerate([(0, 1), (1, 1.1), (1.1, 1.3)])
    ]
    return problem(star(), "stage", joint)


def create_radiocarbon_phases():
    """A Chinese restaurant process of dates, with Student errors and a non-monotonic curve."""
    rng, years = np.random.default_rng(107), np.linspace(2000, 3000, 51)
    curve = years + 35 * rng.normal(size=len(years))
    ages = np.interp([2310, 2310, 2310, 2480, 2480, 2700], years, curve) + 25 * rng.normal(size=6)

    @model
    def excavation():
        dates, sizes = [], []
        for i, age in enumerate(ages):
            weights = jnp.array([*sizes, 1.0])
            phase = int(sample(f"phase_{i}", dist.Categorical(weights / weights.sum())))
            if phase == len(dates):
                dates.append(sample(f"date_{phase}", dist.Uniform(2000, 3000)))
                sizes.append(0)
            sizes[phase] += 1
            expected_age = jnp.interp(dates[phase], years, curve)
            sample(f"age_{i}", dist.StudentT(5, expected_age, 25), observed=age)
        deterministic("phase_count", len(dates))

    @functools.cache
    def compute_block_weight(block):
        def log_density(dates):
            expected_ages = np.interp(dates, years, curve)
            return stats.t.logpdf(ages[list(block), None], 5, expected_ages, 25).sum(0)

        pieces = [log_integral(log_density, year, year + 20, 20) for year in years[:-1]]
        return special.logsumexp(pieces) - np.log(1000) + special.gammaln(len(block))

    partitions = [[]]
    for i in range(len(ages)):
        partitions = [
            [*blocks[:j], (*block, i), *blocks[j + 1 :]]
            for blocks in partitions
            for j, block in enumerate([*blocks, ()])
        ]
    joint = np.full(len(ages), -np.inf)
    for blocks in partitions:
        log_weight = sum(map(compute_block_weight, blocks)) - special.gammaln(len(ages) + 1)
        joint[len(blocks) - 1] = np.logaddexp(joint[len(blocks) - 1], log_weight)
    return problem(excavation(), "phase_count", joint, 1)


PROBLEMS = [create_mass_function, create_stellar_stage, create_radiocarbon_phases]
