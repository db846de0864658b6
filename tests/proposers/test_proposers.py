import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from checks import assert_evidence, assert_pmf, assert_within
from upix import ConvergenceWarning, ModelError, deterministic, dist, factor, infer, model, sample
from upix_proposers import Distinct, Enumerate, Frontier, Mutate, StartAt, Suggest

COUNTS = np.arange(200)


@model
def counting(y):
    k = int(sample("k", dist.Poisson(2.0)))
    sample("y", dist.Normal(sample("x", dist.Normal(k, 0.3)), 0.4), observed=y)


def compute_exact_log_evidences(y):
    return stats.poisson.logpmf(COUNTS, 2.0) + stats.norm.logpdf(y, COUNTS, 0.5)


@model
def isolated_mode(location):
    """The evidence near the prior's bulk gives no indication of the mode."""
    k = int(sample("k", dist.Poisson(2.0)))
    factor("peak", 60.0 * (k == location))


def assert_posterior_of_k(result, log_evidences):
    assert_pmf(result, "k", dict(enumerate(special.softmax(log_evidences))))
    assert_evidence(result, special.logsumexp(log_evidences))


@pytest.mark.parametrize("proposer", ["mutate", "enumerate"])
def test_count_with_continuous_latent(proposer):
    assert_posterior_of_k(infer(counting(4.4), proposer=proposer), compute_exact_log_evidences(4.4))


def test_mutation_finds_paths_of_negligible_prior_mass():
    assert_posterior_of_k(
        infer(counting(19.0), proposer="mutate"), compute_exact_log_evidences(19.0)
    )


def test_array_mutation_crosses_guard_in_prior_tail():
    @model
    def threshold():
        x = sample("x", dist.Normal(0.0, 1.0).expand([2]))
        deterministic("high", bool(x[1] > 5))
        sample("y", dist.Normal(x[1], 0.5), observed=6.25)

    result = infer(threshold(), proposer="mutate")
    assert_pmf(result, "high", {True: 0.5})
    assert_evidence(result, stats.norm.logpdf(6.25, 0, math.sqrt(1.25)))


def test_enumeration_finds_isolated_mode():
    assert infer(isolated_mode(15), proposer="enumerate").slps[0].label == "k=15"


def test_enumeration_opens_every_outcome_of_finite_decision():
    @model
    def unlikely():
        if sample("rare", dist.Bernoulli(1e-30)):
            factor("reward", math.log(3e30))

    assert infer(unlikely(), proposer="enumerate").pmf("rare")[1] == pytest.approx(0.75)


def test_enumeration_extends_range_of_discretized_real():
    @model
    def rounded():
        cell = int(sample("x", dist.Exponential(1.0)) // 4)
        deterministic("cell", cell)
        factor("reward", 16.0 * (cell == 4))

    expected = special.softmax(-4.0 * COUNTS + 16.0 * (COUNTS == 4))
    result = infer(rounded(), proposer=Enumerate(min_prior=1e-8), tolerance=0.02)
    assert_pmf(result, "cell", dict(enumerate(expected[:6])), 0.02)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.floats(-30, 30), min_size=2, max_size=3), min_size=1, max_size=3))
def test_enumeration_of_a_finite_tree_is_exact(levels):
    @model
    def tree():
        for depth, rewards in enumerate(levels):
            choice = int(sample(f"c{depth}", dist.DiscreteUniform(0, len(rewards) - 1)))
            factor(f"f{depth}", rewards[choice])

    result = infer(tree(), proposer="enumerate")
    expected = sum(special.logsumexp(rewards) - math.log(len(rewards)) for rewards in levels)
    assert len(result.slps) == math.prod(map(len, levels))
    assert result.log_evidence == pytest.approx(expected)
    assert result.unopened_prior_mass == 0


@pytest.mark.slow
def test_probes_estimate_slps_beyond_enumeration_limit():
    @model
    def flips():
        return sum(bool(sample(f"b{i}", dist.Bernoulli(0.5))) for i in range(12))

    result = infer(flips(), proposer=Enumerate(limit=40), tolerance=0.05)
    assert len(result.slps) < 2**12 / 2
    assert_pmf(result, "return", dict(enumerate(stats.binom.pmf(range(13), 12, 0.5))), 0.05)


def test_start_at_finds_isolated_mode():
    assert infer(isolated_mode(25), proposer="prior").pmf("k").get(25, 0.0) == 0
    result = infer(isolated_mode(25), proposer=StartAt({"k": 25}, then="prior"))
    assert_posterior_of_k(result, stats.poisson.logpmf(COUNTS, 2.0) + 60.0 * (COUNTS == 25))


def test_start_at_without_fallback_gives_conditional_posterior():
    result = infer(counting(2.4), proposer=StartAt([{"k": 2}, {"k": 3}], then=None))
    expected = special.softmax(compute_exact_log_evidences(2.4)[2:4])
    assert {slp.label for slp in result.slps} == {"k=2", "k=3"}
    assert_pmf(result, "k", {2: expected[0], 3: expected[1]})
    assert result.unopened_prior_mass == pytest.approx(1 - stats.poisson.pmf([2, 3], 2.0).sum())


def test_start_at_accepts_conditionally_reached_site():
    @model
    def nested():
        if sample("deep", dist.Bernoulli(0.2)):
            return int(sample("k", dist.Poisson(2.0)))
        return -1

    assert infer(nested(), proposer=StartAt({"k": 7}, then=None)).pmf("return") == {7: 1.0}


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ({"kk": 3}, ValueError, "no latent site 'kk'"),
        ({"k": -1}, ValueError, "'k' has probability zero"),
        ({"k": 2.5}, ValueError, "site 'k' takes values like"),
        ({"k": [1, 2]}, ValueError, "site 'k' takes values like"),
        ([3], TypeError, "values by name"),
    ],
)
def test_invalid_start_raises(values, error, message):
    with pytest.raises(error, match=message):
        infer(counting(2.0), proposer=StartAt(values))


def test_suggest_function_directs_search():
    def suggest_neighbours(standings):
        if not standings.has_evidence:
            return [{"k": 0}]
        best = max(standings, key=lambda entry: entry.log_evidence).slp.pinned["k"]
        return [{"k": best + step} for step in (-2, -1, 1, 2)]

    result = infer(counting(12.0), proposer=Suggest(suggest_neighbours, then=None))
    assert_posterior_of_k(result, compute_exact_log_evidences(12.0))


def test_suggestions_beyond_max_slps_warn():
    endless = Suggest(lambda standings: [{"k": len(standings)}], then=None)
    with pytest.warns(ConvergenceWarning, match="max_slps"):
        infer(isolated_mode(3), proposer=endless, max_slps=5)


SCALES = np.array([0.3, 1.0, 3.0])


@model
def terms(probs):
    """A sum of exchangeable terms. The kind of term i is drawn with probabilities `probs[i]`."""
    kinds = [int(sample(f"kind{i}", dist.Categorical(row))) for i, row in enumerate(probs)]
    total = sum(sample(f"x{i}", dist.Normal(0.0, SCALES[kind])) for i, kind in enumerate(kinds))
    deterministic("form", "+".join("abc"[kind] for kind in sorted(kinds)))
    sample("y", dist.Normal(total, 1.0), observed=2.0)


def compute_form_evidences(probs):
    evidences = Counter()
    for kinds in np.ndindex(*[3] * len(probs)):
        prior = math.prod(row[kind] for row, kind in zip(probs, kinds, strict=True))
        likelihood = stats.norm.pdf(2.0, 0, math.sqrt(1 + (SCALES[list(kinds)] ** 2).sum()))
        evidences["+".join("abc"[kind] for kind in sorted(kinds))] += prior * likelihood
    return evidences


@pytest.mark.parametrize("search", ["frontier", "mutate", "enumerate"])
@pytest.mark.parametrize("last", [[1 / 3] * 3, [0.7, 0.2, 0.1]], ids=["equal", "unequal"])
def test_equivalent_slps_are_inferred_once_and_all_counted(search, last):
    probs = np.array([[1 / 3] * 3, [1 / 3] * 3, last])
    result = infer(terms(probs), proposer=Distinct("form", search))
    expected = compute_form_evidences(probs)
    assert len(result.slps) == len(expected) == 10
    assert_pmf(result, "form", {form: z / expected.total() for form, z in expected.items()})
    assert_evidence(result, math.log(expected.total()))
    assert result.unexplored == pytest.approx(0, abs=1e-9)


def test_the_multiplicity_is_reported():
    by_kinds = Distinct(lambda slp: tuple(sorted(slp.pinned.values())))
    result = infer(terms(np.full((3, 3), 1 / 3)), proposer=by_kinds)
    sizes = {slp.draws("form")[0][0]: slp.diagnostics.get("multiplicity", 1) for slp in result.slps}
    assert [sizes[form] for form in ("a+a+a", "a+a+c", "a+b+c")] == pytest.approx([1, 3, 6])


@pytest.mark.slow
def test_duplicates_among_probes_are_counted_without_bias():
    @model
    def flips():
        heads = sum(bool(sample(f"b{i}", dist.Bernoulli(0.5))) for i in range(13))
        factor("tilt", 0.3 * deterministic("heads", heads))

    result = infer(flips(), proposer=Distinct("heads", "prior"), tolerance=0.04)
    prob = special.expit(0.3)
    assert len(result.slps) <= 14
    assert_pmf(result, "heads", dict(enumerate(stats.binom.pmf(range(14), 13, prob))), 0.04)
    assert_within(result.log_evidence, -13 * math.log(2 - 2 * prob), result.log_evidence_se)


@pytest.mark.parametrize(
    ("key", "message"),
    [("from", "lacks"), ("total", "varies within"), (lambda slp: 0, "cannot be equivalent")],
)
def test_invalid_key_raises(key, message):
    @model
    def growing():
        size = int(sample("size", dist.DiscreteUniform(1, 2)))
        deterministic("total", sample("x", dist.Normal(0.0, 1.0).expand([size])).sum())

    with pytest.raises(ModelError, match=message):
        infer(growing(), proposer=Distinct(key))


@pytest.mark.parametrize(
    ("kind", "name"), [(Mutate, "attempts"), (Enumerate, "limit"), (Enumerate, "min_prior")]
)
def test_invalid_settings_raise(kind, name):
    with pytest.raises(ValueError, match=name):
        kind(**{name: 0})


@pytest.mark.parametrize("lookahead", [-1, 1.5, "2", None])
def test_an_invalid_lookahead_raises(lookahead):
    with pytest.raises(ValueError, match="lookahead must be an integer of at least 0"):
        Frontier(lookahead)
