"""How many balls are in an urn? An exact answer from noisy draws with replacement."""

import jax.numpy as jnp

import upix
from upix import dist, factor, model, sample


@model
def urn(observed_colours, max_count):
    count = sample("count", dist.Poisson(6.0))
    if (count < 1) | (count > max_count):
        factor("impossible", -jnp.inf)
        return
    is_black = sample("is_black", dist.Bernoulli(0.5).expand([count]))
    for index, colour in enumerate(observed_colours):
        ball = sample(f"ball_{index}", dist.DiscreteUniform(0, count - 1))
        probability = jnp.where(is_black[ball], 0.8, 0.2)
        sample(f"colour_{index}", dist.Bernoulli(probability), observed=colour)


def main(quick: bool = False) -> None:
    result = upix.infer(urn([0, 1] * 5, 4 if quick else 25), method="exact", tolerance=1e-6)
    for count, probability in sorted(result.pmf("count").items())[:12]:
        print(f"{count:2} balls: {probability:.6f}")
    print(f"log Z = {result.log_evidence:.6f}")


if __name__ == "__main__":
    main()
