"""Segment sums and nearest-centre searches equal their definitions, also at ties and NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from upix.graph import Program, ancestors, constant, record, sum_blocks, sum_segments, variable

pytestmark = pytest.mark.usefixtures("x64")

POINTS = {
    "with ties": np.random.default_rng(0).integers(-5, 25, 50) / 10,
    "clustered": np.append(np.geomspace(1e-9, 1e-3, 49), 2.0),
}
INDEXES = {
    "sorted": lambda edges, points: jnp.searchsorted(jnp.sort(edges), points),
    "unsorted": lambda edges, points: jnp.searchsorted(edges, points, side="right"),
    "shifted": lambda edges, points: jnp.searchsorted(jnp.sort(edges)[1:], points) // 2 + 3,
    "greater": lambda edges, points: (points[:, None] > edges).sum(1),
    "at most": lambda edges, points: (edges[:, None] <= points).sum(0),
}


def evaluate_both(inputs, outputs, *arrays):
    program = Program(inputs, outputs)
    return program(*arrays), jax.jit(jax.vmap(program.trace))(*arrays)


@pytest.mark.parametrize("points", POINTS.values(), ids=POINTS)
@pytest.mark.parametrize("find_index", INDEXES.values(), ids=INDEXES)
def test_sums_over_intervals(find_index, points):
    rng = np.random.default_rng(1)
    edges = rng.choice([*points[::5], -np.inf, -9.0, 0.55, 2.0, 9.0, np.inf, np.nan], (100, 4))
    values = rng.normal(size=50)
    matrix = np.add.outer(values, values) ** 2
    source = variable("edges", (4,), float)
    index = record(lambda x: find_index(x, points), source)
    outputs = [*sum_segments([constant(values)], index, 5), sum_blocks(constant(matrix), index, 5)]
    assert index not in ancestors(outputs[:1])
    one_hot = np.eye(5)[jax.vmap(lambda x: find_index(x, points))(edges)]
    for sums, blocks in evaluate_both([source], outputs, edges):
        np.testing.assert_allclose(sums, values @ one_hot, atol=1e-12)
        np.testing.assert_allclose(blocks, one_hot.swapaxes(1, 2) @ matrix @ one_hot, atol=1e-10)


SEARCHES = {
    "squared": lambda x, points: ((points[:, None] - x) ** 2).sum(-1).argmin(1),
    "norm": lambda x, points: jnp.linalg.norm(x[:, None] - points, axis=2).argmin(0),
    "product": lambda x, points: (points @ x.T + x[:, 0]).argmax(-1),
    "image": lambda x, points: abs(points.reshape(8, 1, 5, 2) - x[:, None]).sum(3).argmin(1),
}


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("search", SEARCHES.values(), ids=SEARCHES)
def test_nearest_centre(search, count):
    rng = np.random.default_rng(count)
    points = rng.integers(0, 4, (40, 2)).astype(float)
    centres = rng.choice([*range(4)] * 6 + [np.nan, np.inf], (100, count, 2))
    source = variable("centres", (count, 2), float)
    expected = jax.vmap(lambda x: search(x, points))(centres)
    for (actual,) in evaluate_both(
        [source], [record(lambda x: search(x, points), source)], centres
    ):
        np.testing.assert_array_equal(actual, expected)
