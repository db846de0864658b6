"""The default method on models with too many SLPs to infer one by one, against exact answers."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_evidence, assert_within
from upix import deterministic, dist, factor, model, sample

TOLERANCE = 0.05
GRID = np.linspace(-8, 8, 3201)


def infer(program, **options):
    result = upix.infer(program, **{"tolerance": TOLERANCE} | options)
    assert result.slps[0].diagnostics["method"] == "rjmcmc"
    return result


def integrate_level(counts):
    """The log evidence of Poisson `counts` with one log rate, which is standard normal."""
    log_likelihood = stats.poisson.logpmf(counts[:, None], np.exp(GRID)).sum(axis=0)
    return special.logsumexp(log_likelihood + stats.norm.logpdf(GRID), b=GRID[1] - GRID[0])


COUNTS = np.random.default_rng(0).poisson(np.exp(np.linspace(-1, 1, 24))[:, None], (24, 4))


@model
def effects_by_branches():
    log_rate = jnp.zeros(len(COUNTS))
    for index, column in enumerate(np.eye(len(COUNTS))):
        if sample(f"use_{index}", dist.Bernoulli(0.4)):
            log_rate += column * sample(f"effect_{index}", dist.Normal())
    sample("counts", dist.Poisson(jnp.exp(log_rate)[:, None]), observed=COUNTS)


@model
def effects_by_mask():
    """The sum couples all indicators, so that they cannot be summed out."""
    use = sample("use", dist.Bernoulli(0.4).expand([len(COUNTS)]))
    effects = sample("effects", dist.Normal().expand([len(COUNTS)]))
    log_rate = (np.eye(len(COUNTS)) + 1e-12) @ (use * effects)
    sample("counts", dist.Poisson(jnp.exp(log_rate)[:, None]), observed=COUNTS)


def solve_effects():
    used = np.log(0.4) + np.array([integrate_level(row) for row in COUNTS])
    unused = np.log(0.6) + stats.poisson.logpmf(COUNTS, 1.0).sum(axis=1)
    return np.logaddexp(used, unused).sum(), special.expit(used - unused)


def test_branches_are_merged():
    log_evidence, inclusion = solve_effects()
    result = infer(effects_by_branches())
    assert_within([result.mean(f"use_{i}") for i in range(len(COUNTS))], inclusion, TOLERANCE)
    assert_evidence(result, log_evidence)


def test_a_vector_of_indicators_gets_the_same_moves():
    assert_within(infer(effects_by_mask()).mean("use"), solve_effects()[1], TOLERANCE)


def test_indicators_that_could_be_summed_out_are_handed_over_if_they_mask_coefficients():
    """Each pair of indicators has a table of four entries, but annealing mixes slowly there."""
    design = np.array([[1.0, 0.8], [0.8, 1.0], [1.0, 1.0]])
    y = np.random.default_rng(5).normal(design @ [np.linspace(-3, 3, 7), np.zeros(7)], 0.3)

    @model
    def outcomes():
        use = sample("use", dist.Bernoulli(0.5).expand([2, 7]))
        effects = sample("effects", dist.Normal(0, 2).expand([2, 7]))
        sample("y", dist.Normal(jnp.dot(design, use * effects), 0.3), observed=y)

    masks = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    covariances = 4 * (design * masks[:, None]) @ design.T + 0.09 * np.eye(3)
    log_joint = np.array([stats.multivariate_normal.logpdf(y.T, cov=x) for x in covariances])
    expected = masks.T @ special.softmax(log_joint, axis=0)
    assert_within(infer(outcomes(), tolerance=0.1).mean("use"), expected, 0.1)


def test_numpy_on_the_path_is_replayed():
    """Neighbours in a chain of spins interact, so Z is a product of transfer matrices."""
    fields = np.linspace(-1.5, 1.5, 20)

    @model
    def spins():
        chosen = [i for i in range(20) if sample(f"up_{i}", dist.Bernoulli(0.5))]
        factor("energy", fields[chosen].sum() - np.sum(np.diff(chosen) == 1))

    def compute_evidence(forced=None):
        message = np.array([1.0, 0.0])
        for index, field in enumerate(fields):
            message = message @ [[1, 1], [1, np.exp(-1)]] * [index != forced, np.exp(field)] / 2
        return message.sum()

    result, evidence = infer(spins()), compute_evidence()
    expected = [compute_evidence(index) / evidence for index in range(20)]
    assert_within([result.mean(f"up_{i}") for i in range(20)], expected, TOLERANCE)
    assert_evidence(result, np.log(evidence))


def test_a_tree_is_handed_over_while_its_evidence_rises():
    counts = np.random.default_rng(1).poisson(np.exp(1.5 * np.sin(np.arange(64) / 3) + 0.5))

    def sample_subtree(node, size):
        if size > 2 and sample(f"split_{node}", dist.Bernoulli(0.4)):
            return jnp.concatenate([sample_subtree(2 * node + side, size // 2) for side in (0, 1)])
        return jnp.full(size, sample(f"level_{node}", dist.Normal()))

    @model
    def tree():
        sample("counts", dist.Poisson(jnp.exp(sample_subtree(1, 64))), observed=counts)

    def compute_log_evidence(part):
        if len(part) == 2:
            return integrate_level(part)
        split = np.log(0.4) + sum(map(compute_log_evidence, np.split(part, 2)))
        return np.logaddexp(split, np.log(0.6) + integrate_level(part))

    assert_evidence(infer(tree()), compute_log_evidence(counts))


def test_change_points_of_a_poisson_process():
    """Each gap between two observations holds a change independently (Fearnhead 2006)."""
    size, rate = 60, 5.0
    y = np.repeat([0.0, 3.0, -1.0, 2.0, -2.5, 0.5], 10) + np.random.default_rng(2).normal(size=size)

    @model
    def steps():
        k = sample("k", dist.Poisson(rate))
        changes = jnp.sort(sample("changes", dist.Uniform(0.0, size - 1.0).expand([k])))
        levels = sample("levels", dist.Normal(0.0, 2.0).expand([k + 1]))
        curve = deterministic("curve", levels[jnp.searchsorted(changes, np.arange(size * 1.0))])
        sample("y", dist.Normal(curve, 1.0), observed=y)

    log_stay = -rate / (size - 1)
    log_change, forward = np.log(-np.expm1(log_stay)), [0.0]
    for stop in range(1, size + 1):
        terms = [
            forward[start] + (start > 0) * log_change + (stop - start - 1) * log_stay
            + stats.multivariate_normal.logpdf(y[start:stop], cov=np.eye(stop - start) + 4)
            for start in range(stop)
        ]  # fmt: skip
        forward.append(special.logsumexp(terms))
    result = infer(steps())
    assert_evidence(result, forward[-1])
    assert result.mean("curve").shape == (size,)


def test_levels_that_indicators_partition_are_integrated_out():
    """A flip relabels all later blocks, so it is rarely accepted while the levels are latent."""
    y = np.repeat([0.0, 4.0, -3.0, 2.0], 4) + np.random.default_rng(3).normal(size=16)

    @model
    def partition():
        starts = sample("starts", dist.Bernoulli(0.2).expand([len(y) - 1]))
        levels = sample("levels", dist.Normal(0.0, 3.0).expand([len(y)]))
        blocks = jnp.concatenate([jnp.zeros(1, int), jnp.cumsum(starts)])
        sample("y", dist.Normal(levels[blocks], 1.0), observed=y)

    forward = [0.0]
    for stop in range(1, len(y) + 1):
        terms = [
            forward[start] + (start > 0) * np.log(0.2) + (stop - start - 1) * np.log(0.8)
            + stats.multivariate_normal.logpdf(y[start:stop], cov=np.eye(stop - start) + 9)
            for start in range(stop)
        ]  # fmt: skip
        forward.append(special.logsumexp(terms))
    result = infer(partition(), method="rjmcmc", estimator="bridge")
    assert_evidence(result, forward[-1])
    assert result.mean("levels").shape == y.shape
    assert result.slps[0].diagnostics["jump_rate"] > 0.1


def test_an_unbounded_recursion_falls_back_to_replay():
    """The number of leaves of a binary branching process has Catalan probabilities."""

    def count_leaves(node):
        if sample(f"split_{node}", dist.Bernoulli(0.3)):
            return count_leaves(2 * node) + count_leaves(2 * node + 1)
        return 1

    @model
    def branching():
        sample("y", dist.Normal(deterministic("leaves", count_leaves(1)), 1.0), observed=4.0)

    splits = np.arange(40)
    joint = special.comb(2 * splits, splits) / (splits + 1) * 0.3**splits * 0.7 ** (splits + 1)
    joint *= stats.norm.pdf(4.0, splits + 1)
    result = infer(branching(), method="rjmcmc", estimator="bridge", tolerance=0.1)
    assert_evidence(result, np.log(joint.sum()))
    assert_within(result.pmf("leaves")[3], joint[2] / joint.sum(), 0.1)


def test_executors_give_the_same_answer():
    executors = "serial", "processes"
    results = [infer(effects_by_branches(), executor=x, tolerance=0.1) for x in executors]
    assert results[0].log_evidence == results[1].log_evidence


def test_a_run_that_is_stopped_early_is_not_converged():
    with pytest.warns(upix.ConvergenceWarning, match="max_seconds"):
        result = upix.infer(effects_by_branches(), tolerance=0.002, max_seconds=2)
    assert not result.converged


@pytest.mark.parametrize("is_merged", [True, False])
def test_an_invalid_parameter_on_some_paths_is_an_error(is_merged):
    @model
    def invalid():
        scale = 1.0
        for index in range(20):
            flag = sample(f"use_{index}", dist.Bernoulli(0.5))
            if (flag if is_merged else [0, 1][flag]) and index < 3:
                scale -= 0.4
        sample("y", dist.Normal(0.0, scale), observed=0.5)

    with pytest.raises(upix.ModelError, match="scale"):
        infer(invalid())


@pytest.mark.slow
def test_a_site_that_is_binary_on_some_paths_only():
    @model
    def mixed():
        flags = [[0, 1][sample(f"use_{index}", dist.Bernoulli(0.5))] for index in range(20)]
        is_wide = flags[0] and flags[1]
        value = sample("value", dist.DiscreteUniform(0, 4) if is_wide else dist.Bernoulli(0.5))
        factor("tilt", 1.0 * value)

    wide, binary = np.exp(np.arange(5)) / 5 / 4, np.exp(np.arange(2)) / 2 * 3 / 4
    result = infer(mixed())
    assert_evidence(result, np.log(wide.sum() + binary.sum()))
    assert_within(result.pmf("value")[4], wide[4] / (wide.sum() + binary.sum()), TOLERANCE)


def test_draws_that_reach_max_decisions_do_not_converge():
    @model
    def loop():
        length = 0
        while sample(f"continues_{length}", dist.Bernoulli(0.5)):
            length += 1
        factor("tilt", 0.6 * length)

    with pytest.warns(upix.ConvergenceWarning, match="max_decisions=8"):
        assert not infer(loop(), method="rjmcmc", max_decisions=8).converged
