"""A lost pedestrian (Mak et al. 2021): a loop that runs a random number of times."""

import jax.numpy as jnp

import upix
from upix import dist, model, sample


@model
def walk(measured):
    """She starts within 3 km of home and wanders until she is there. How far off did she start?"""
    start = sample("start", dist.Uniform(0.0, 3.0))
    position, distance, step_count = start, 0.0, 0
    while (position > 0) & (distance < 10):
        step_count += 1
        step = sample(f"step_{step_count}", dist.Uniform(-1.0, 1.0))
        position, distance = position + step, distance + jnp.abs(step)
    sample("measured", dist.Normal(distance, 0.1), observed=measured)


def main(quick: bool = False):
    result = upix.infer(walk(1.1), tolerance=0.05 if quick else 0.003, keep="start")
    print(result)
    low, high = result.quantile("start", [0.05, 0.95])
    print(f"She started {low:.2f} to {high:.2f} km from home.")


if __name__ == "__main__":
    main()
