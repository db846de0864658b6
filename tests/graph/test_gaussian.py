"""The dense-Gaussian path gives NumPyro's density and JAX's gradient, however it is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import upix
from upix import dist, model, sample
from upix.api import Registry
from upix.graph import Program, ancestors, gaussian_conditionals, record, variable

RNG = np.random.default_rng(0)
GRIDS = {"even": np.arange(30) / 32, "uneven": np.sort(RNG.random(30))}
DATA = RNG.standard_normal(30)


def likelihood(x, t):
    d = jnp.abs(t[:, None] - t)
    periodic = jnp.exp(-2 * jnp.sin(d / jnp.exp(x[0])) ** 2)
    linear = (t[:, None] - x[1]) * (t - x[1])
    rough = jnp.exp(-((d / jnp.exp(x[2])) ** 1.5))
    near = jnp.where(d < jnp.exp(x[2]), 1 - d / jnp.exp(x[2]), 0.0)
    covariance = periodic * linear + rough * near + 0.1 * jnp.eye(len(t))
    return dist.MultivariateNormal(x[3] * t, covariance)


@model
def process(t):
    sample("y", likelihood(sample("x", dist.Normal(jnp.zeros(4))), t), observed=DATA)


@pytest.mark.parametrize(("grid", "compiled"), [("even", True), ("even", False), ("uneven", False)])
def test_density_and_gradient_are_those_of_numpyro(grid, compiled):
    t, x = GRIDS[grid], np.random.default_rng(1).standard_normal((3, 4))
    with jax.enable_x64(True):
        densities = Registry(process(t)).follow(()).densities
        plain = jax.value_and_grad(lambda x: likelihood(x, t).log_prob(DATA))
        log_density, expected_gradient = jax.jit(jax.vmap(plain))(x)
        np.testing.assert_allclose(densities.joint(x, compiled=compiled)[1], log_density)
        gradient = densities.gradient(x, np.ones(3), compiled=compiled)[2]
        np.testing.assert_allclose(gradient, expected_gradient - x)


def test_a_stationary_kernel_takes_one_exponential_for_each_distance():
    with jax.enable_x64(True):
        (site,) = Registry(process(GRIDS["even"])).follow(()).sites[1:]
        assert max(x.size for x in ancestors([site.log_prob]) if x.kind == "exp") == 30


def test_conditionals_sum_to_each_leading_marginal():
    factor = RNG.standard_normal((30, 30))
    covariance = factor @ factor.T + np.eye(30)
    inputs = [variable("K", (30, 30), np.float64), variable("r", (30,), np.float64)]
    (terms,) = Program(inputs, [gaussian_conditionals(*inputs)])(covariance[None], DATA[None])
    for n in (1, 7, 30):
        expected = stats.multivariate_normal.logpdf(DATA[:n], cov=covariance[:n, :n])
        assert terms[0, :n].sum() == pytest.approx(expected)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(*[st.booleans()] * 4, st.sampled_from([(1, 4), (20, 4), (2, 25)]))
def test_triangular_solves_satisfy_their_equations(left_side, lower, transpose_a, fixed, sizes):
    rng, (rows, n) = np.random.default_rng(2), sizes
    a = rng.standard_normal((rows, n, n)) + 9 * np.eye(n)
    b = rng.standard_normal((rows, n, 3) if left_side else (rows, 3, n))
    inputs = [variable("a", a.shape[1:], np.float64), variable("b", b.shape[1:], np.float64)]
    options = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
    solved = record(
        lambda x, y: jax.lax.linalg.triangular_solve(a[0] if fixed else x, y, **options), *inputs
    )
    (x,) = Program(inputs, [solved])(a, b)
    matrix = (np.tril if lower else np.triu)(a[:1] if fixed else a)
    matrix = matrix.mT if transpose_a else matrix
    np.testing.assert_allclose(matrix @ x if left_side else x @ matrix, b, atol=1e-10)


@pytest.mark.parametrize("shape", [(2, 3, 3), (20, 3, 3), (20, 2, 1, 1), (3, 2, 25, 25)])
def test_cholesky_matches_jax_on_indefinite_matrices(shape):
    factors = np.random.default_rng(3).standard_normal(shape)
    matrices = factors @ factors.mT + np.eye(shape[-1])
    matrices[0, ..., -1, -1] = -1
    matrix = variable("a", shape[1:], np.float64)
    program = Program([matrix], [record(jnp.linalg.cholesky, matrix)])
    np.testing.assert_allclose(program(matrices), program(matrices, compiled=True), atol=1e-12)


@pytest.mark.parametrize("fault", [-2 * np.eye(30), np.tri(30, k=-1) / 100])
def test_an_invalid_covariance_raises(fault):
    @model
    def faulty():
        covariance = sample("s", dist.Uniform(0.5, 1)) * np.eye(30) + fault
        sample("y", dist.MultivariateNormal(0.0, covariance), observed=DATA)

    with pytest.raises(upix.ModelError, match="'y' has an invalid covariance_matrix"):
        upix.infer(faulty())
