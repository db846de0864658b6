"""A normal mixture fitted by variational message passing."""

import jax.numpy as jnp
import numpy as np

import upix
from upix import dist, model, plate, sample
from upix_vmp import marginal


@model
def mixture(y, component_count):
    weights = sample("weights", dist.Dirichlet(jnp.ones(component_count)))
    with plate("components", component_count):
        means = sample("means", dist.Normal(0.0, 10.0))
        precisions = sample("precisions", dist.Gamma(1.0, 1.0))
    with plate("points", len(y)):
        label = sample("label", dist.Categorical(weights))
        sample("y", dist.Normal(means[label], precisions[label] ** -0.5), observed=y)


def main(quick: bool = False) -> None:
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-4.0, 0.0, 6.0], 60 if quick else 1000, p=[0.5, 0.3, 0.2]))
    result = upix.infer(mixture(y, 3), method="vmp")
    means = marginal(result, "means")
    for weight, mean, sd in zip(result.mean("weights"), means.loc, means.scale, strict=True):
        print(f"weight {weight:.2f}, mean {mean:.2f} ± {sd:.2f}")
    print(f"log Z is at least {result.log_evidence:.2f}")


if __name__ == "__main__":
    main()
