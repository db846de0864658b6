"""Ecology, epidemiology, genetics and cell biology."""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy import linalg, special, stats

from problems.answers import nodes, problem
from problems.quadrature import integrate_box
from upix import deterministic, dist, model, sample


def create_capture_recapture():
    """Otis's closed-population models: constant, time-varying or trap-dependent capture."""
    rng, is_marked, first, again = np.random.default_rng(104), np.zeros(90, bool), [], []
    for probability in (0.24, 0.3, 0.25, 0.31, 0.25):
        is_caught = rng.uniform(size=len(is_marked)) < probability
        first.append(np.sum(is_caught & ~is_marked))
        again.append(np.sum(is_caught & is_marked))
        is_marked |= is_caught
    first, again = np.array(first), np.array(again)
    marked, seen = np.cumsum(first) - first, first.sum()

    @model
    def trapping():
        size = seen + sample("unseen", dist.Geometric(0.02))
        structure = sample("structure", dist.Categorical(jnp.ones(3) / 3))
        if structure == 1:
            capture = jnp.stack([sample(f"capture_{t}", dist.Beta(2, 4)) for t in range(5)])
        else:
            capture = sample("capture", dist.Beta(2, 4))
        recapture = sample("recapture", dist.Beta(2, 4)) if structure == 2 else capture
        sample("first", dist.Binomial(size - marked, capture), observed=first)
        sample("again", dist.Binomial(marked, recapture), observed=again)

    def integrate_beta(successes, trials):
        return special.betaln(2 + successes, 4 + trials - successes) - special.betaln(2, 4)

    sizes = seen + np.arange(3000)
    unmarked = sizes[:, None] - marked
    shared = np.log(special.comb(unmarked, first) * special.comb(marked, again)).sum(1)
    shared += stats.geom.logpmf(sizes - seen + 1, 0.02) - np.log(3)
    by_structure = [
        integrate_beta(seen + again.sum(), 5 * sizes),
        integrate_beta(first + again, sizes[:, None]).sum(1),
        integrate_beta(seen, unmarked.sum(1)) + integrate_beta(again.sum(), marked.sum()),
    ]
    return problem(trapping(), "structure", special.logsumexp(by_structure + shared, axis=1))


def create_disease_cluster():
    """A circle of raised risk, or none. The likelihood is a step function of its geometry."""
    rng = np.random.default_rng(105)
    location, expected = rng.uniform(size=(40, 2)), rng.uniform(3, 12, 40)
    cases = rng.poisson(expected * np.where(np.hypot(*(location - [0.3, 0.6]).T) < 0.22, 1.6, 1))

    @model
    def surveillance():
        risk = sample("background", dist.Gamma(10.0, 10.0))
        if sample("has_cluster", dist.Bernoulli(0.5)):
            centre = sample("centre", dist.Uniform(0, 1).expand([2]))
            radius = sample("radius", dist.Uniform(0.05, 0.35))
            is_inside = jnp.linalg.norm(location - centre, axis=1) < radius
            risk = jnp.where(is_inside, sample("raised", dist.Gamma(4.0, 2.0)), risk)
        sample("cases", dist.Poisson(risk * expected), observed=cases)

    def integrate_gamma(count, exposure, shape, rate):
        normalizer = shape * np.log(rate) - special.gammaln(shape)
        return (
            normalizer + special.gammaln(shape + count) - (shape + count) * np.log(rate + exposure)
        )

    def log_density(x, y):
        # The radius is integrated exactly, over the intervals between the districts' distances.
        distance = np.hypot(x - location[:, 0], y - location[:, 1])
        order = np.argsort(distance)
        widths = np.diff(np.sort(distance).clip(0.05, 0.35), prepend=0.05, append=0.35)
        count, exposure = (np.pad(v[order].cumsum(1), [(0, 0), (1, 0)]) for v in (cases, expected))
        terms = integrate_gamma(count, exposure, 4, 2)
        terms += integrate_gamma(cases.sum() - count, expected.sum() - exposure, 10, 10)
        return (special.logsumexp(terms, b=widths / 0.3, axis=1, keepdims=True),)

    joint = np.array(
        [
            integrate_gamma(cases.sum(), expected.sum(), 10, 10),
            integrate_box(log_density, [(0, 1)] * 2, 600),
        ]
    )
    constant = np.sum(cases * np.log(expected) - special.gammaln(cases + 1)) - np.log(2)
    return problem(surveillance(), "has_cluster", joint + constant)


def create_coalescent():
    """Kingman's coalescent with a change of population size. How many lineages predate it?"""
    sample_size, change_time, ancient_size, mutation_count = 8, 0.4, 3.0, 14

    @model
    def genealogy():
        theta = sample("theta", dist.Gamma(4.0, 2.0))
        lineages, time, length, size, survivors = sample_size, 0.0, 0.0, 1.0, 1
        while lineages > 1:
            rate = lineages * (lineages - 1) / 2 / size
            wait = sample(f"wait_{lineages}_{size}", dist.Exponential(rate))
            if size == 1 and time + wait > change_time:
                length += lineages * (change_time - time)
                time, size, survivors = change_time, ancient_size, lineages
            else:
                time, length, lineages = time + wait, length + lineages * wait, lineages - 1
        sample("mutations", dist.Poisson(theta * length / 2), observed=mutation_count)
        deterministic("survivors", survivors)

    def compute_likelihoods(theta):
        # A Markov chain on (lineages, mutations so far), which stops at one lineage.
        lineages, width = np.arange(1, sample_size + 1), mutation_count + 1
        merge_rates, mutation_rates = lineages * (lineages - 1) / 2, theta * lineages / 2
        mutation_rates[0] = 0
        merges = np.kron(np.diag(merge_rates[1:], -1) - np.diag(merge_rates), np.eye(width))
        mutations = np.kron(np.diag(mutation_rates), np.eye(width, k=1) - np.eye(width))
        recent = linalg.expm((merges + mutations) * change_time)[-width]
        # The probability of absorption with `mutation_count` mutations, from each state.
        rates, is_absorbing = merges / ancient_size + mutations, np.arange(len(merges)) < width
        ancient = linalg.solve(rates + np.diag(is_absorbing), np.eye(len(rates))[mutation_count])
        return (recent * ancient).reshape(sample_size, width).sum(1)

    thetas, log_weights = nodes(0, 16, 40)
    weights = np.exp(log_weights) * stats.gamma.pdf(thetas, 4, scale=0.5)
    joint = np.log(weights @ [compute_likelihoods(theta) for theta in thetas])
    return problem(genealogy(), "survivors", joint, 1)


def create_quartet_phylogeny():
    """Three unrooted trees of four taxa, with five branch lengths and two-state characters."""
    patterns = np.array([(0, *rest) for rest in itertools.product((0, 1), repeat=3)])
    counts = np.array([38, 5, 4, 4, 3, 3, 2, 6])
    leaf_orders = [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)]

    def compute_pattern_probabilities(leaves, lengths, xp):
        def transition(branch, is_same):
            return (1 + xp.exp(-2 * lengths[branch]) * (2 * is_same - 1)) / 2

        def join(pair, state):
            left, right = (transition(leaf, patterns[:, leaf] == state) for leaf in pair)
            return left * right

        return sum(
            join(leaves[:2], u) * transition(4, u == v) * join(leaves[2:], v)
            for u, v in itertools.product((0, 1), repeat=2)
        )

    @model
    def phylogeny():
        leaves = leaf_orders[sample("topology", dist.DiscreteUniform(0, 2))]
        lengths = [sample(f"length_{branch}", dist.Exponential(10.0)) for branch in range(5)]
        probabilities = compute_pattern_probabilities(leaves, lengths, jnp)
        sample("patterns", dist.Multinomial(counts.sum(), probabilities), observed=counts)

    def compute_evidence(leaves):
        def log_density(*roots):
            roots = np.array(roots)
            probabilities = compute_pattern_probabilities(leaves, roots**2, np)
            return counts * np.log(probabilities), np.sum(np.log(20 * roots) - 10 * roots**2, 0)

        return integrate_box(log_density, [(0, 0.8)] * 5, 18)

    constant = special.gammaln(counts.sum() + 1) - special.gammaln(counts + 1).sum() - np.log(3)
    return problem(phylogeny(), "topology", [compute_evidence(x) + constant for x in leaf_orders])


def create_gene_expression():
    """Gillespie's simulation of transcription and decay, with a noisy reading of the last count."""
    duration, decay, reading = 2.0, 0.4, 3.2

    @model
    def cell():
        synthesis = sample("synthesis", dist.Gamma(3.0, 2.0))
        molecules, time, event_count = 0, 0.0, 0
        while True:
            total_rate = synthesis + decay * molecules
            time += sample(f"wait_{event_count}", dist.Exponential(total_rate))
            if time > duration:
                break
            is_birth = sample(f"is_birth_{event_count}", dist.Bernoulli(synthesis / total_rate))
            molecules, event_count = molecules + 2 * is_birth - 1, event_count + 1
        sample("fluorescence", dist.Normal(molecules, 0.7), observed=reading)
        deterministic("event_count", event_count)

    # Births are negative binomial, and each molecule independently lasts to the end.
    births, deaths = np.indices((40, 40))
    survival = -np.expm1(-decay * duration) / (decay * duration)
    joint = stats.nbinom.pmf(births, 3, 2 / (2 + duration))
    joint *= stats.binom.pmf(deaths, births, 1 - survival)
    joint *= stats.norm.pdf(reading, births - deaths, 0.7)
    by_event_count = np.bincount((births + deaths).ravel(), joint.ravel())[:40]
    return problem(cell(), "event_count", np.log(by_event_count))


PROBLEMS = [
    create_capture_recapture,
    create_disease_cluster,
    create_coalescent,
    create_quartet_phylogeny,
    create_gene_expression,
]
