"""A regression tree on two predictors, fitted to a simulated step function.

Each split halves a cell, along each axis in turn, and is less probable the deeper the cell is.
Naming a site after its node lets chains prune and regrow one subtree while the others stay.
"""

import jax.numpy as jnp
import numpy as np

import upix
from upix import deterministic, dist, model, sample


def sample_node(x, name, depth, max_depth):
    """Return the subtree's prediction at the points `x` of the unit square, and its leaf count."""
    if depth < max_depth and sample(f"{name}.splits", dist.Bernoulli(0.9 / (1 + depth / 2))):
        # This binary digit of a coordinate says which half of the cell the point is in.
        is_upper = np.floor(x[:, depth % 2] * 2 ** (depth // 2 + 1)) % 2 == 1
        lower, lower_count = sample_node(x, f"{name}L", depth + 1, max_depth)
        upper, upper_count = sample_node(x, f"{name}U", depth + 1, max_depth)
        return jnp.where(is_upper, upper, lower), lower_count + upper_count
    return jnp.full(len(x), sample(f"{name}.mean", dist.Normal(0.0, 2.0))), 1


@model
def tree(x, y, max_depth):
    prediction, leaf_count = sample_node(x, "root", 0, max_depth)
    deterministic("leaves", leaf_count)
    sample("y", dist.Normal(prediction, 0.7), observed=y)
    return prediction


def main(quick: bool = False) -> None:
    point_count, max_depth, tolerance = (40, 2, 0.2) if quick else (300, 5, 0.03)
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(point_count, 2))
    signal = np.where(x[:, 0] < 0.5, 2.0 * (x[:, 1] > 0.75), -1.5 + 1.0 * (x[:, 0] > 0.75))
    y = signal + 0.7 * rng.normal(size=point_count)
    result = upix.infer(tree(x, y, max_depth), method="rjmcmc", tolerance=tolerance)
    print(f"The draws lie in {len(result.slps)} trees, of {result.mean('leaves'):.1f} leaves")
    print(f"RMS error of the mean: {np.mean((result.mean('return') - signal) ** 2) ** 0.5:.2f}")


if __name__ == "__main__":
    main()
