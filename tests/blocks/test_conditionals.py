"""On random programs, a block's conditional differs from the joint density by a constant."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from upix import ModelError, dist, factor, model, plate, sample
from upix.api import Meter, Registry, Target, draw_prior, validate_slp
from upix.graph import ancestors
from upix_blocks import Local, conditional, partition, structured
from upix_kernels import RW
from upix_numerics import colour_graph

SIZE = 10


def get_slp(function, path=()):
    return Registry(model(function)(), 100).follow(path)


def make_random_program(seed):
    """Return a model whose vectors depend on earlier ones through varied operations."""

    def program():
        rng = np.random.default_rng(seed)
        shared = sample("shared", dist.Normal())
        vectors = [shared * jnp.ones(SIZE)]

        def get_mean():
            x, order = vectors[rng.integers(len(vectors))], rng.integers(SIZE, size=SIZE)
            return [
                lambda: x,
                lambda: x * shared,
                lambda: x[order],
                lambda: jnp.roll(x, 1) - x,
                lambda: jnp.where(order > 4, x, vectors[-1][::-1]),
                lambda: x - x.mean(),
                lambda: jnp.cumsum(x) / SIZE,
                lambda: np.eye(SIZE)[order] @ x,
                lambda: jnp.tile(x.reshape(2, -1).sum(axis=0), 2),
                lambda: jnp.logaddexp(x, vectors[-1]),
                lambda: x[order[0]] + jnp.zeros(SIZE),
            ][rng.integers(11)]()

        for index in range(4):
            name, mean = f"x{index}", get_mean()
            value = [
                lambda n, m: sample(n, dist.Normal(m)),
                lambda n, m: sample(n, dist.Normal(m).to_event(1)),
                lambda n, m: jnp.log(sample(n, dist.Gamma(3.0, jnp.exp(jnp.tanh(m))))),
                lambda n, m: sample(n, dist.Uniform(m - 1, m + jnp.exp(shared))),
                lambda n, m: sample(n, dist.Bernoulli(logits=m)) * 1.0,
                lambda n, m: m[sample(n, dist.Categorical(jnp.ones(3) / 3).expand([SIZE]))],
                lambda n, m: sample(n, dist.Dirichlet(jnp.ones((SIZE, 3))))[:, 0] + m,
                lambda n, m: jnp.stack(
                    [sample(f"{n}_{i}", dist.Laplace(m[i])) for i in range(SIZE)]
                ),
            ][rng.integers(8)](name, mean)
            vectors.append(value)
            match rng.integers(4):
                case 0:
                    likelihood = dist.Normal(get_mean())
                    sample(f"y{index}", likelihood, observed=rng.normal(size=(2, SIZE)))
                case 1:
                    factor(f"y{index}", -jnp.sum(get_mean() ** 2) / 3)
                case 2:
                    rate = jnp.exp(get_mean() / 9)
                    sample(f"y{index}", dist.Poisson(rate), observed=np.ones(SIZE))
        if jnp.all(vectors[-1] > -2.5):
            factor("bonus", shared)

    return program


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31))
def test_conditionals_differ_from_the_full_density_by_a_constant(seed):
    slp, rng = get_slp(make_random_program(seed), (1,)), np.random.default_rng(seed)
    target, coordinates = Target.of(slp, Meter()).at(0.6), np.arange(slp.space.dimension)
    current, other = (slp.space.unconstrain(draw_prior(slp.latents, 32, rng)) for _ in range(2))
    is_finite = target.log_density(target.evaluate(current)) > -np.inf
    current, other = current[is_finite], other[is_finite]

    def mutate(block):
        return np.where(np.isin(coordinates, block), other, current)

    def assert_same_change(block, local_change):
        before, after = (target.log_density(target.evaluate(x)) for x in (current, mutate(block)))
        np.testing.assert_allclose(local_change, after - before, atol=1e-8)

    sites = [coordinates[span] for span in slp.space.slices.values()]
    for block in (sites[rng.integers(len(sites))], np.sort(rng.choice(coordinates, 2, False))):
        local = Target.of(slp, Meter(), conditional(slp, block)).at(0.6)
        before, after = (local.log_density(local.evaluate(x)) for x in (current, mutate(block)))
        assert_same_change(block, after - before)

    classes, shared = partition(slp, coordinates)
    covered = np.concatenate([shared, *(groups.columns.ravel() for groups in classes)])
    assert sorted(covered) == list(coordinates)
    beta = np.full(len(current), 0.6)
    for columns, _, density in classes:
        before, after = (density(current, x[:, columns.T], beta)[0] for x in (current, other))
        change = after - before
        assert_same_change(columns, change.sum(axis=1))
        for group in rng.choice(len(columns), 2):
            assert_same_change(columns[group], change[:, group])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**31))
def test_no_factor_has_two_variables_of_one_colour(seed):
    incidence = np.random.default_rng(seed).random((12, 20)) < 0.15
    colour = colour_graph(sparse.csr_array(incidence))
    assert all(len(set(colour[row])) == row.sum() for row in incidence)


def make_hierarchy(groups, looped):
    y = np.random.default_rng(0).normal(size=(groups, 200))

    def function():
        mean = sample("mean", dist.Normal())
        if looped:
            for i in range(groups):
                x = sample(f"x_{i}", dist.LogNormal(mean))
                sample(f"y_{i}", dist.Normal(x), observed=y[i])
        else:
            with plate("groups", groups, dim=-2):
                sample("y", dist.Normal(sample("x", dist.LogNormal(mean))), observed=y)

    return get_slp(function)


@pytest.mark.parametrize("looped", [False, True])
def test_conditional_of_one_group_in_ten_costs_a_tenth(looped):
    slp, block = make_hierarchy(10, looped), np.array([4])
    fraction = conditional(slp, block).cost(10**6, True) / slp.densities.joint.cost(10**6, True)
    assert 0.05 < fraction < 0.13
    assert structured(RW(), slp, block) == Local(RW())


@pytest.mark.parametrize("looped", [False, True])
def test_programs_do_not_grow_with_a_plate_or_a_loop(looped):
    def count_ops(slp):
        (groups,), shared = partition(slp, np.arange(slp.space.dimension))
        programs = [slp.densities.joint, slp.densities.gradient, slp.densities.likelihood]
        programs += [groups.density, conditional(slp, shared)]
        return [sum(bool(x.op) for x in ancestors(program.outputs)) for program in programs]

    assert count_ops(make_hierarchy(40, looped)) == count_ops(make_hierarchy(200, looped))


def test_partition_groups_coupled_coordinates_and_colours_chains():
    def function():
        with plate("groups", 9):
            a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
            sample("y", dist.Normal(a + b), observed=0.0)
        walk = sample("walk", dist.Normal().expand([20]))
        factor("smooth", -jnp.sum(jnp.diff(walk) ** 2))
        factor("total", -(sample("coupled", dist.Normal().expand([20])).sum() ** 2))

    classes, shared = partition(get_slp(function), np.arange(58))
    assert [groups.columns.tolist() for groups in classes] == [
        [[i, i + 9] for i in range(9)],
        [[i] for i in range(18, 38, 2)],
        [[i] for i in range(19, 38, 2)],
    ]
    assert shared.tolist() == list(range(38, 58))


def test_rolled_loop_keeps_density_and_validation():
    y = np.random.default_rng(1).normal(size=(40, 2))

    def looped(scale=1.0):
        last = sample("rate", dist.Exponential())
        for i in range(40):
            last = sample(f"x_{i}", dist.Gamma(2.0, last))
            sample(f"y_{i}", dist.Normal(last, scale if i == 7 else 1.0), observed=y[i])

    slp, rng = get_slp(looped), np.random.default_rng(2)
    position = rng.normal(size=(3, 41))
    x = np.exp(position)
    log_prior = stats.gamma(2, scale=1 / x[:, :-1]).logpdf(x[:, 1:]).sum(axis=1) - x[:, 0]
    log_likelihood = stats.norm(x[:, 1:, None]).logpdf(y).sum(axis=(1, 2))
    expected = [log_prior + position.sum(axis=1), log_likelihood]
    np.testing.assert_allclose(slp.densities.joint(position), expected)
    assert slp.densities.log_likelihood_bound == pytest.approx(80 * stats.norm.logpdf(0))
    with pytest.raises(ModelError, match="'y_7' has an invalid scale"):
        validate_slp(get_slp(lambda: looped(0.0)), slp.space.constrain(position))


@pytest.mark.parametrize(("covariates", "is_grouped"), [(5, True), (30, False)])
def test_many_shared_parameters_default_to_joint_update(covariates, is_grouped):
    design = np.random.default_rng(3).normal(size=(50, covariates))

    def regression():
        slopes = sample("slopes", dist.Normal().expand([covariates]))
        sample("y", dist.Normal(sample("x", dist.Normal(design @ slopes))), observed=np.zeros(50))

    assert bool(structured(None, get_slp(regression))) == is_grouped


def test_a_loop_of_vector_sites_is_rolled():
    def vectors(count):
        def function():
            for i in range(count):
                sample(f"x_{i}", dist.Normal(sample(f"mean_{i}", dist.Normal()), np.ones(3)))

        return get_slp(function).densities.joint

    assert len(ancestors(vectors(40).outputs)) == len(ancestors(vectors(80).outputs))
    position = np.random.default_rng(4).normal(size=(40, 4))
    expected = stats.norm.logpdf(position - position[:, :1] * [0, 1, 1, 1]).sum()
    assert vectors(40)(position.reshape(1, -1))[0] == pytest.approx(expected)
