"""Dependency analysis is sound for every operation, and exact for the common ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upix import dist, factor, model, plate, sample
from upix.api import Dependence, FactorGraph, Registry
from upix.graph import evaluate, record, variable

SPARSE = np.array([[1.0, 0, 0, 0], [0, 0, 2, 0], [0, 3, 0, 4]])
EXACT = {
    "elementwise": lambda x: jnp.exp(x) * x[0],
    "custom derivative": lambda x: jnp.logaddexp(x[0], x[1]),
    "transpose": lambda x: x.T.reshape(2, 6)[::-1],
    "neighbours": lambda x: x[:, 1:] - x[:, :-1],
    "gather": lambda x: x[np.array([2, 0, 0]), np.array([1, 1, 3])],
    "pad": lambda x: jnp.pad(x[0], 2, constant_values=x[2, 2]),
    "stack": lambda x: jnp.stack([x[0, 0], x[1, 1], x.sum()]),
    "split": lambda x: jnp.concatenate(jnp.split(x, 2, axis=1)[::-1]),
    "row sums": lambda x: x - x.sum(1, keepdims=True) ** 2,
    "prefixes": lambda x: jnp.cumsum(x, 1),
    "mask": lambda x: jnp.where(SPARSE > 0, x, 0.0),
    "product": lambda x: x @ x.T,
    "sparse left": lambda x: SPARSE @ x.T,
    "sparse right": lambda x: x @ SPARSE.T,
    "batched product": lambda x: jnp.einsum("ij,ij->i", x, x),
    "segments": lambda x: jax.ops.segment_sum(x, np.array([1, 0, 1]), 2),
}
CONSERVATIVE = {
    "sort": lambda x: jnp.sort(x, 1),
    "set": lambda x: x.at[1].set(x[0]),
    "sampled index": lambda x: x[jnp.argmax(x[:, 0])],
    "sampled indices": lambda x: x[jnp.argmax(x, 0), np.arange(4)],
    "out of bounds": lambda x: jnp.take(x > 0, np.array([1, 40])) * 1.0,
    "solve": lambda x: jnp.linalg.cholesky(x[:, :, None] * x[:, None] + 2 * np.eye(4)),
}


@pytest.mark.parametrize("name", [*EXACT, *CONSERVATIVE])
def test_dependence_matches_single_element_perturbations(name):
    x = variable("x", (3, 4), np.float64)
    node = record((EXACT | CONSERVATIVE)[name], x)
    rng = np.random.default_rng(0)
    points = np.repeat(rng.normal(size=(12, 1, 16)), 13, axis=1)
    points[np.arange(12), np.arange(1, 13)] = rng.normal(size=(12, 16))
    (values,) = evaluate([node], {x: points.reshape(3, 4, -1)})
    values = values.reshape(node.size, 13, 16)
    changed = (np.abs(values[:, 1:] - values[:, :1]) > 1e-12).any(-1)
    actual = Dependence([x]).matrix(node).toarray()
    assert (actual >= changed).all()
    assert name in CONSERVATIVE or (actual == changed).all()


def test_known_index_selects_one_element_per_context():
    x, index = variable("x", (4,), np.float64), variable("index", (), np.int64)
    node = record(lambda x, index: 2 * x[3 - index], x, index)
    scopes = Dependence([x], {index: np.arange(4)}).scopes(node)
    assert scopes.tolist() == [[{3}, {2}, {1}, {0}]]


def test_factors_sum_to_log_density_with_small_scopes():
    @model
    def chain():
        scale = sample("scale", dist.Exponential(1.0))
        x = sample("x", dist.Normal(jnp.zeros(6), scale).to_event(1))
        factor("smooth", -scale * jnp.sum(jnp.diff(x) ** 2) / 2 + x[0])
        with plate("data", 6):
            sample("y", dist.Normal(x, 1.0), observed=np.arange(6.0))
        if jnp.all(x < 9):
            sample("z", dist.Normal(x, 1.0).to_event(1), observed=np.ones(6))

    slp = Registry(chain()).follow([1])
    graph = FactorGraph(slp)
    point = {slp.latents[0].value: np.array([0.7]), slp.latents[1].value: np.arange(6.0)[:, None]}

    def compute_total(nodes):
        return sum(part.sum() for part in evaluate(nodes, point))

    assert compute_total([t.node for t in graph.terms]) == pytest.approx(
        compute_total([site.log_prob for site in slp.sites])
    )
    assert graph.incidence.sum(axis=1).max() == 3
    assert graph.incidence.shape == (graph.factor_slices[-1].stop, 7)
