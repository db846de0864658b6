"""Elimination equals brute force, on random programs and on models with closed forms."""

import itertools
from collections import defaultdict

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import upix
from checks import assert_within
from upix import deterministic, dist, factor, model, sample
from upix.api import FactorGraph, Meter, Registry
from upix_exact import Exact, ExactDCC, summed_out
from upix_exact.auxiliary import add_auxiliary_variables
from upix_exact.contraction import Contraction
from upix_exact.elimination import clamp_finite
from upix_exact.network import TensorNetwork, find_selectors
from upix_exact.solvers import Enumeration
from upix_exact.supports import infer_domains

ELIMINATION_ONLY = Exact(max_listed=1)


def make_random_program(seed):
    """Return a model parameterized by its primitives and array library, so NumPy can run it."""

    def program(draw, add_factor, xp, scale=1.0):
        rng = np.random.default_rng(seed)
        values = list(draw("row", rng.dirichlet(np.ones(2), 3)))
        for i in range(3):
            parent, size = values[rng.integers(len(values))], rng.integers(2, 4)
            if rng.random() < 0.3:
                values.append(draw(f"x{i}", xp.minimum(parent + 1, 2)))
            else:
                values.append(draw(f"x{i}", xp.asarray(rng.dirichlet(np.ones(size), 3))[parent]))
        stacked = xp.stack(values)
        for i in range(4):
            a, b, c = (values[j] for j in rng.permutation(len(values))[:3])
            table, kind = scale * xp.asarray(rng.normal(size=(3, 3, 3))), rng.integers(6)
            ends = rng.integers(len(values), size=(2, 4))
            if kind == 0:
                add_factor(f"f{i}", table[a, b, c])
            elif kind == 1:
                add_factor(f"f{i}", -0.7 * xp.sum(table[0][stacked[ends[0]], stacked[ends[1]]]))
            elif kind == 2:
                add_factor(f"f{i}", table[0, 0][stacked[:4][values[-1]]])
            elif kind == 3:
                add_factor(f"f{i}", xp.where(a + b <= c, -xp.inf, 0.3 * a))
            elif kind == 4:
                add_factor(f"f{i}", xp.cumsum(stacked)[:3] @ table[0, 0] + table[1, 1, 1])
            elif a + b > c:
                add_factor(f"f{i}", table[0, a, c])
        return values[0] + 2 * values[-2]

    return program


def as_model(program, scale=lambda: 1.0):
    def draw(name, param):
        prior = dist.Categorical(param) if jnp.ndim(param) else dist.DiscreteUniform(0, param)
        return sample(name, prior)

    return model(lambda: program(draw, factor, jnp, scale()))()


def enumerate_states(program):
    """Return log Z and the marginal of each name, by running `program` once per joint state."""
    totals = defaultdict(lambda: defaultdict(float))
    for *row, x0, x1, x2 in itertools.product(*[range(2)] * 3, *[range(3)] * 3):
        state, weights = {"row": tuple(row), "x0": x0, "x1": x1, "x2": x2}, []

        def draw(name, param, state=state, weights=weights):
            param = param if np.ndim(param) else np.full(param + 1, 1 / (param + 1))
            chosen = np.arange(param.shape[-1]) == np.array(state[name])[..., None]
            weights.append((param * chosen).sum(-1).prod())
            return np.array(state[name])

        state["return"] = program(draw, lambda _, w, ws=weights: ws.append(np.exp(w)), np)
        for name, value in state.items():
            totals[name][value] += np.prod(weights)
    evidence = sum(totals["row"].values())
    pmfs = {name: {v: w / evidence for v, w in pmf.items()} for name, pmf in totals.items()}
    return np.log(evidence), pmfs


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(i, marks=pytest.mark.slow) for i in range(12, 80))]
)
def test_elimination_equals_brute_force(seed):
    program = make_random_program(seed)
    log_evidence, pmfs = enumerate_states(program)
    for method in (ELIMINATION_ONLY, Exact(max_listed=1, memory=4), Exact()):
        result = upix.infer(as_model(program), method=method, tolerance=1e-6, progress=False)
        assert result.log_evidence == pytest.approx(log_evidence, abs=1e-10)
        for name, pmf in pmfs.items():
            actual = result.pmf(name)
            assert [actual.get(v, 0.0) for v in pmf] == pytest.approx(list(pmf.values()), abs=1e-10)
        # Joint samples and marginals come from separate computations.
        sample_mean = sum(
            slp.weight * slp.posterior.values["return"] @ slp.posterior.weights
            for slp in result.slps
        )
        assert_within(sample_mean, result.mean("return"), result.sd("return") / 128)


@pytest.mark.parametrize("seed", range(200, 208))
def test_marginalization_equals_brute_force(seed):
    program = make_random_program(seed)
    registry = Registry(as_model(program, lambda: sample("scale", dist.Normal())))
    slps = {registry.follow(path) for path in itertools.product([0, 1], repeat=4)}
    parts = [summed_out(slp).densities.likelihood(np.ones(1))[0] for slp in slps]
    assert special.logsumexp(parts) == pytest.approx(enumerate_states(program)[0], abs=1e-10)


@pytest.mark.parametrize("seed", range(100, 116))
def test_selectors_and_auxiliary_variables_preserve_log_z(seed):
    """Small programs trigger neither transformation, so both are applied explicitly."""
    slp = Registry(as_model(make_random_program(seed))).follow([], lambda fork: 1)
    graph = FactorGraph(slp)
    domains, _ = infer_domains(graph)
    terms, extended = [term.node for term in graph.terms], domains.copy()
    expected, _ = Enumeration(slp, domains).solve(Meter(), None)
    for parts in (
        (domains, terms, find_selectors(domains, terms)),
        (extended, add_auxiliary_variables(extended, terms, {}, min_states=2), ()),
    ):
        network = TensorNetwork(*parts, 2**25, 2**25)
        tables = list(map(clamp_finite, network.compute_tables(Meter())))
        assert Contraction(network, 2**20).compute_log_z(tables, Meter()) == pytest.approx(expected)


TRANSITIONS = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.0, 0.3, 0.7]])
CENTRES = np.arange(3.0)


def run_forward_backward(y):
    emissions = stats.norm.pdf(y[:, None], CENTRES, 0.7)
    alpha, beta = [TRANSITIONS[0] * emissions[0]], [np.ones(3)]
    for t in range(1, len(y)):
        alpha.append(alpha[-1] @ TRANSITIONS * emissions[t])
        beta.append(TRANSITIONS @ (beta[-1] * emissions[-t]))
    evidence = alpha[-1].sum()
    return np.log(evidence), np.array(alpha) * beta[::-1] / evidence


def test_looped_hmm_matches_forward_backward():
    y = np.random.default_rng(0).normal(1, 1, 40)

    @model
    def chain():
        state = 0
        for t, value in enumerate(y):
            state = sample(f"z{t}", dist.Categorical(jnp.asarray(TRANSITIONS)[state]))
            sample(f"y{t}", dist.Normal(jnp.asarray(CENTRES)[state], 0.7), observed=value)

    log_evidence, states = run_forward_backward(y)
    result = ExactDCC(chain(), progress=False).run(0)
    assert result.log_evidence == pytest.approx(log_evidence, abs=1e-9)
    assert [result.mean(f"z{t}") for t in range(40)] == pytest.approx(states @ CENTRES, abs=1e-9)
    samples = result.slps[0].posterior.values
    assert not any(((samples[f"z{t}"] == 2) & (samples[f"z{t + 1}"] == 0)).any() for t in range(39))


def test_vectorized_hmm_matches_forward_backward():
    y = np.random.default_rng(1).normal(1, 1, 301)

    @model
    def chain():
        z = sample("z", dist.DiscreteUniform(0, 2).expand([len(y)]).to_event(1))
        transitions = jnp.log(TRANSITIONS * 3)
        factor("moves", transitions[0, z[0]] + transitions[z[:-1], z[1:]].sum())
        sample("y", dist.Normal(jnp.asarray(CENTRES)[z], 0.7).to_event(1), observed=y)
        deterministic("ends", z[0] + z[-1])

    log_evidence, states = run_forward_backward(y)
    result = upix.infer(chain(), progress=False)
    means = states @ CENTRES
    assert result.log_evidence == pytest.approx(log_evidence, abs=1e-9)
    assert result.mean("ends") == pytest.approx(means[0] + means[-1], abs=1e-9)
    assert result.mean("z") == pytest.approx(means, abs=1e-9)
    assert result.sd("z") ** 2 == pytest.approx(states @ CENTRES**2 - means**2, abs=1e-9)
    assert (result.quantile("z", 0.4) == (states.cumsum(1) < 0.4).sum(1)).all()
    z, _ = result.draws("z")
    assert_within(z.mean(), means.mean(), z.mean(axis=1).std() / np.sqrt(len(z)))


@pytest.mark.parametrize("vectorized", [False, True])
def test_selector_encoding_solves_large_urn(vectorized):
    n, observed = 40, np.array([1, 1, 0, 1, 1])

    @model
    def urn():
        black = sample("black", dist.Bernoulli(0.3).expand([n]))
        picked = sample("picked", dist.DiscreteUniform(0, n - 1).expand([len(observed)]))
        sample("seen", dist.Bernoulli(0.2 + 0.6 * black[picked]), observed=observed)
        return black[7]

    @model
    def looped_urn():
        black = jnp.stack([sample(f"ball{i}", dist.Bernoulli(0.3)) for i in range(n)])
        for index, colour in enumerate(observed):
            picked = sample(f"picked{index}", dist.DiscreteUniform(0, n - 1))
            sample(f"seen{index}", dist.Bernoulli(0.2 + 0.6 * black[picked]), observed=colour)
        return black[7]

    fraction = np.arange(n + 1) / n
    likelihood = (0.2 + 0.6 * fraction) ** 4 * (0.8 - 0.6 * fraction)
    joint = stats.binom.pmf(np.arange(n + 1), n, 0.3) * likelihood
    result = upix.infer(urn() if vectorized else looped_urn(), method="exact", progress=False)
    assert result.log_evidence == pytest.approx(np.log(joint.sum()), abs=1e-10)
    assert result.mean("return") == pytest.approx(joint @ fraction / joint.sum(), abs=1e-10)
    samples = result.slps[0].posterior.values
    if vectorized:
        first = np.take_along_axis(samples["black"], samples["picked"][:, :1], 1)
        expected = joint @ (0.8 * fraction / (0.2 + 0.6 * fraction)) / joint.sum()
        assert_within(first.mean(), expected, 0.5 / np.sqrt(len(first)))
    else:
        assert list(result.pmf("picked2").values()) == pytest.approx([1 / n] * n)


def make_ising_model(side):
    @model
    def spins():
        s = 2 * sample("up", dist.Bernoulli(0.5).expand([side, side])) - 1
        factor("bonds", 0.3 * (jnp.sum(s[1:] * s[:-1]) + jnp.sum(s[:, 1:] * s[:, :-1])))

    return spins()


@pytest.mark.parametrize("memory", [2**23, 2**6])
def test_ising_model_matches_transfer_matrix(memory):
    rows = np.array(list(itertools.product([-1, 1], repeat=6)))
    within = np.exp(0.3 * (rows[:, 1:] * rows[:, :-1]).sum(1))
    total = within @ np.linalg.matrix_power(np.exp(0.3 * rows @ rows.T) * within, 5).sum(1)
    result = upix.infer(make_ising_model(6), method=Exact(memory=memory), progress=False)
    assert result.log_evidence == pytest.approx(np.log(total) - 36 * np.log(2), abs=1e-10)


def test_size_error_reports_required_work():
    with pytest.raises(upix.ModelError, match=r"at least 2\^\d+\.\d operations to sum over 'up'"):
        upix.infer(make_ising_model(45), method="exact", progress=False)


def test_size_error_reports_the_cheaper_network():
    @upix.model
    def many_draws():
        is_black = upix.sample("is_black", dist.Bernoulli(0.5).expand([22]))
        for index in range(60):
            ball = upix.sample(f"ball_{index}", dist.DiscreteUniform(0, 21))
            upix.factor(f"seen_{index}", jnp.where(is_black[ball], -0.2, -1.6))

    # Plain tables have 22 × 2^22 entries per draw. The order encoding takes 2^60 operations.
    with pytest.raises(upix.ModelError, match=r"at least 2\^2\d\.\d table entries"):
        upix.infer(many_draws(), method="exact", progress=False)


def test_auto_samples_where_a_table_is_too_large():
    @model
    def votes():
        x = sample("x", dist.Bernoulli(0.5).expand([60]))
        sample("y", dist.Normal((x / 2).sum(), 2.0), observed=16.5)

    with pytest.raises(upix.ModelError, match=r"2\^60\.0 table entries to sum over 'x'"):
        upix.infer(votes(), method="exact", progress=False)
    result, k = upix.infer(votes(), progress=False), np.arange(61)
    expected = np.log(stats.binom.pmf(k, 60, 0.5) @ stats.norm.pdf(16.5, k / 2, 2.0))
    assert_within(result.log_evidence, expected, result.log_evidence_se)


@pytest.mark.parametrize("looped", [False, True])
def test_sum_of_many_dice(looped):
    @model
    def dice():
        die = dist.DiscreteUniform(1, 6)
        if looped:
            total = sum(sample(f"die{i}", die) for i in range(25))
        else:
            total = sample("dice", die.expand([5, 5])).sum()
        sample("y", dist.Normal(total, 2.0), observed=110.0)
        return total

    prior = np.polynomial.polynomial.polypow([0] + [1 / 6] * 6, 25)
    joint = prior * stats.norm.pdf(110.0, np.arange(151), 2.0)
    result = upix.infer(dice(), method="exact", progress=False)
    mean = joint @ np.arange(151) / joint.sum()
    assert result.log_evidence == pytest.approx(np.log(joint.sum()), abs=1e-10)
    assert result.mean("return") == pytest.approx(mean, abs=1e-9)
    assert result.mean("die3" if looped else "dice") == pytest.approx(mean / 25, abs=1e-9)
    assert_within(result.slps[0].posterior.values["return"].mean(), mean, result.sd("return") / 50)


def test_guard_on_wide_disjunction():
    @model
    def alarms():
        faults = sample("faults", dist.Bernoulli(0.02).expand([70]))
        sample("alarm", dist.Bernoulli(0.9 if faults.any() else 0.1), observed=1)

    result = upix.infer(alarms(), method="exact", progress=False)
    evidence = 0.9 - 0.8 * 0.98**70
    assert result.log_evidence == pytest.approx(np.log(evidence), abs=1e-10)
    assert result.mean("faults") == pytest.approx(0.018 / evidence, abs=1e-10)


def test_continuous_site_is_named_in_error():
    with pytest.raises(
        upix.ModelError, match=r"(?s)'level', which is continuous.*test_elimination"
    ):
        upix.infer(model(lambda: sample("level", dist.Normal()))(), method="exact", progress=False)


@pytest.mark.parametrize("observed", [3, 90])
def test_truncation_adapts_to_data_in_the_prior_tail(observed):
    @model
    def thinned():
        n = sample("n", dist.Poisson(5.0))
        kept = sample("kept", dist.Binomial(n, 0.6))
        sample("seen", dist.Binomial(kept, 0.5), observed=observed)

    result = upix.infer(thinned(), progress=False)
    assert result.log_evidence == pytest.approx(stats.poisson.logpmf(observed, 1.5), abs=1e-9)
    assert result.mean("n") == pytest.approx(observed + 3.5, abs=1e-9)


def test_count_with_unbounded_factor_needs_a_guard():
    @model
    def tilted(maximum):
        n = sample("n", dist.Poisson(1.0))
        factor("tilt", 6.0 * n)
        if maximum and n > maximum:
            factor("large", -jnp.inf)

    with pytest.raises(upix.ModelError, match="'n', which has no upper bound"):
        upix.infer(tilted(None), method="exact", progress=False)
    expected = special.logsumexp(stats.poisson.logpmf(np.arange(10), 1.0) + 6.0 * np.arange(10))
    result = upix.infer(tilted(9), method="exact", progress=False)
    assert result.log_evidence == pytest.approx(expected, abs=1e-10)


def test_branches_on_the_elements_of_an_array():
    gains = np.array([1.0, -0.5, 0.2, 2.0])

    @model
    def selection():
        use = sample("use", dist.Bernoulli(0.3).expand([4]))
        factor("gain", sum(gains[j] for j in range(4) if use[j]))

    result = upix.infer(selection(), tolerance=1e-4, progress=False)
    odds = 0.3 * np.exp(gains)
    assert result.log_evidence == pytest.approx(np.log(odds + 0.7).sum(), abs=1e-10)
    assert result.mean("use") == pytest.approx(odds / (odds + 0.7), abs=1e-10)


@pytest.mark.parametrize("method", [ELIMINATION_ONLY, Exact()])
def test_nan_raises_only_in_feasible_states(method):
    @model
    def rare(guarded):
        a, b = (sample(name, dist.Bernoulli(1e-6)) for name in "ab")
        if not guarded or a + b < 2:
            factor("root", jnp.sqrt(1.0 - a - b))

    with pytest.raises(upix.ModelError, match="'root' has a log density that is NaN"):
        upix.infer(rare(False), method=method, progress=False)
    result = upix.infer(rare(True), method=method, progress=False)
    assert result.log_evidence == pytest.approx(np.log(np.e * (1 - 2e-6) + 2e-6), abs=1e-9)
