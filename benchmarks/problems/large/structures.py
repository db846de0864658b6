"""Trees, graphs and subsets. The answers factorize, and the size's posterior is a convolution."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from problems.answers import gram_evidence, integrate_around_mode, nodes, problem
from upix import deterministic, dist, model, plate, sample

MAX_CONTEXT_LENGTH = 8


def convolve_logs(first, second):
    """Return the log of the convolution of `exp(first)` and `exp(second)`."""
    total = np.full(len(first) + len(second) - 1, -np.inf)
    np.logaddexp.at(
        total, np.add.outer(range(len(first)), range(len(second))), np.add.outer(first, second)
    )
    return total


def count_contexts(spikes, max_length):
    """Map each context, most recent bin first, to its numbers of bins and of spikes."""
    text, counts = "".join(map(str, spikes)), {}
    for index in range(max_length, len(spikes)):
        history = text[index - max_length : index][::-1]
        for length in range(max_length + 1):
            bin_count, spike_count = counts.get(history[:length], (0, 0))
            counts[history[:length]] = bin_count + 1, spike_count + int(spikes[index])
    return counts


def solve_context_tree(counts, max_length, context=""):
    """Return the log joint for 0, 1, ... splits below `context`."""
    bin_count, spike_count = counts.get(context, (0, 0))
    leaf = special.betaln(1 + spike_count, 1 + bin_count - spike_count)
    if len(context) == max_length:
        return np.array([leaf])
    children = [solve_context_tree(counts, max_length, context + symbol) for symbol in "01"]
    return np.r_[leaf, convolve_logs(*children)] + np.log(0.5)


def create_spike_context_tree(scale=1):
    """A variable-length Markov chain (Kontoyiannis et al. 2022), with 511 possible nodes."""
    rng, probabilities = np.random.default_rng(104), {}

    def draw_tree(context):
        if len(context) < 4 or (len(context) < MAX_CONTEXT_LENGTH and rng.random() < 0.5):
            draw_tree(context + "0")
            draw_tree(context + "1")
        else:
            probabilities[context] = rng.beta(2, 2)

    draw_tree("")
    history = "0" * MAX_CONTEXT_LENGTH
    for uniform in rng.random(5000 * scale):
        prefixes = (history[:length] for length in range(MAX_CONTEXT_LENGTH + 1))
        context = next(prefix for prefix in prefixes if prefix in probabilities)
        history = str(int(uniform < probabilities[context])) + history
    spikes = np.array(list(history[::-1]), int)
    lagged = np.lib.stride_tricks.sliding_window_view(spikes, MAX_CONTEXT_LENGTH + 1)[:, ::-1]

    def grow(context, rows):
        depth = len(context)
        if depth < MAX_CONTEXT_LENGTH and sample(f"split_{context}", dist.Bernoulli(0.5)):
            previous = rows[:, depth + 1]
            return (
                1
                + grow(context + "0", rows[previous == 0])
                + grow(context + "1", rows[previous == 1])
            )
        probability = sample(f"probability_{context}", dist.Beta(1.0, 1.0))
        sample(f"spikes_{context}", dist.Bernoulli(probability), observed=rows[:, 0])
        return 0

    @model
    def context_tree():
        deterministic("splits", grow("", lagged))

    counts = count_contexts(spikes, MAX_CONTEXT_LENGTH)
    return problem(context_tree(), "splits", solve_context_tree(counts, MAX_CONTEXT_LENGTH))


def solve_gene_network(expression):
    by_gene = []
    for gene, y in enumerate(expression.T):
        parents = expression[:, :gene]
        masks = np.array(list(itertools.product([0, 1], repeat=gene))).reshape(2**gene, gene)
        half_width = min(3, 8 / np.sqrt(len(y)))
        log_sds, log_weights = nodes(-half_width, half_width, 80)
        log_evidence = gram_evidence(
            (parents.T @ parents * masks[:, None] * masks[:, :, None])[:, None],
            (parents.T @ y * masks)[:, None],
            y,
            0.5,
            np.exp(log_sds),
        )
        log_evidence += stats.norm.logpdf(log_sds, 0, 0.5) + log_weights
        log_joint = special.logsumexp(log_evidence, axis=1)
        log_joint += stats.bernoulli.logpmf(masks, 0.25).sum(1)
        sizes = masks.sum(1)
        by_gene.append([special.logsumexp(log_joint[sizes == size]) for size in range(gene + 1)])
    return functools.reduce(convolve_logs, by_gene)


def create_gene_network(scale=1):
    """A linear Gaussian DAG on 12 genes in a known order, with a branch for each of 66 edges."""
    rng, gene_count = np.random.default_rng(105), 12
    expression = rng.normal(size=(150 * scale, gene_count))
    for gene in range(gene_count):
        weights = rng.normal(0, 0.5, gene) * (rng.random(gene) < 0.25)
        expression[:, gene] += expression[:, :gene] @ weights

    @model
    def network():
        edge_count = 0
        for child in range(gene_count):
            mean = 0.0
            for parent in range(child):
                if sample(f"edge_{parent}_{child}", dist.Bernoulli(0.25)):
                    weight = sample(f"weight_{parent}_{child}", dist.Normal(0, 0.5))
                    mean += weight * expression[:, parent]
                    edge_count += 1
            noise = sample(f"noise_{child}", dist.LogNormal(0, 0.5))
            sample(f"gene_{child}", dist.Normal(mean, noise), observed=expression[:, child])
        deterministic("edges", edge_count)

    return problem(network(), "edges", solve_gene_network(expression))


def integrate_logistic(design, outcome):
    """Return the log evidence with a Normal(0, 2) intercept and standard normal slopes."""
    prior_sds = np.r_[2.0, np.ones(design.shape[1])]
    signed = np.c_[np.ones(len(design)), design] * (2 * outcome[:, None] - 1)

    def compute_log_density(weights):
        log_prior = -(((weights / prior_sds) ** 2 + np.log(2 * np.pi * prior_sds**2)) / 2).sum(1)
        return log_prior + special.log_expit(weights @ signed.T).sum(1)

    return integrate_around_mode(compute_log_density, np.zeros(len(prior_sds)), 6)


def solve_adverse_events(doses, events):
    by_event = []
    for outcome in events.T:
        by_size = []
        for size in range(doses.shape[1] + 1):
            subsets = itertools.combinations(range(doses.shape[1]), size)
            terms = [integrate_logistic(doses[:, list(subset)], outcome) for subset in subsets]
            by_size.append(special.logsumexp(terms))
        by_event.append(by_size)
    log_evidence = functools.reduce(convolve_logs, by_event)
    sizes = np.arange(len(log_evidence))
    return log_evidence + special.betaln(1 + sizes, 4 + sizes[::-1]) - special.betaln(1, 4)


def create_adverse_events(scale=1):
    """Which of 3 correlated drug doses affect each of 16 binary outcomes? 48 indicators."""
    rng, patient_count, shape = np.random.default_rng(106), 200 * scale, (3, 16)
    doses = 0.7 * rng.normal(size=(patient_count, 1)) + 0.7 * rng.normal(size=(patient_count, 3))
    effects = rng.normal(0, 0.7, shape) * (rng.random(shape) < 0.3)
    events = rng.binomial(1, special.expit(rng.normal(-1, 0.5, shape[1]) + doses @ effects))

    @model
    def safety():
        rate = sample("rate", dist.Beta(1.0, 4.0))
        with plate("event", shape[1]):
            baseline = sample("baseline", dist.Normal(0, 2))
            with plate("drug", shape[0]):
                active = sample("active", dist.Bernoulli(rate))
                effect = sample("effect", dist.Normal(0, 1))
        logits = baseline + jnp.dot(doses, active * effect)
        sample("events", dist.Bernoulli(logits=logits), observed=events)
        deterministic("signals", active.sum())

    return problem(safety(), "signals", solve_adverse_events(doses, events))
