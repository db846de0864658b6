"""A normal mixture with conjugate Gibbs updates, and Richardson and Green's split and merge."""

import jax.numpy as jnp
import numpy as np

from upix import deterministic, dist, model, sample
from upix_jumps import RJMCMCDCC, Involution
from upix_kernels import Gibbs
from upix_mcmc import MCMCStep, MCMCSteps

PARAMETERS = ("weights", "means", "variances")


@model
def clusters(y):
    k = deterministic("components", sample("extra", dist.Poisson(2.0)) + 1)
    weights = sample("weights", dist.Dirichlet(jnp.full(k, 5.0)))
    means = sample("means", dist.Normal(jnp.zeros(k), 10.0))
    variances = sample("variances", dist.InverseGamma(jnp.full(k, 2.0), 10.0))
    labels = sample("labels", dist.Categorical(weights).expand([len(y)]))
    sample("y", dist.Normal(means[labels], jnp.sqrt(variances[labels])), observed=y)


def create_gibbs_regime(y):
    def encode_labels(x):
        return 1.0 * (x["labels"] == jnp.arange(x["extra"] + 1)[:, None])

    def condition_weights(x):
        return dist.Dirichlet(5.0 + encode_labels(x).sum(1))

    def condition_means(x):
        precision = 0.01 + encode_labels(x).sum(1) / x["variances"]
        return dist.Normal(encode_labels(x) @ y / x["variances"] / precision, precision**-0.5)

    def condition_variances(x):
        squares = (encode_labels(x) * (y - x["means"][:, None]) ** 2).sum(1)
        return dist.InverseGamma(2.0 + encode_labels(x).sum(1) / 2, 10.0 + squares / 2)

    def condition_labels(x):
        return dist.Categorical(
            logits=compute_log_densities(y[:, None], *(x[name] for name in PARAMETERS))
        )

    return MCMCSteps(
        MCMCStep("weights", Gibbs(condition_weights)),
        MCMCStep("means", Gibbs(condition_means)),
        MCMCStep("variances", Gibbs(condition_variances)),
        MCMCStep("labels", Gibbs(condition_labels)),
    )


def compute_log_densities(y, weight, mean, variance):
    return jnp.log(weight / jnp.sqrt(variance)) - (y - mean) ** 2 / (2 * variance)


def split_component(component, u):
    """Return two components with the weight, mean and variance of one."""
    weight, mean, variance = component
    fractions = jnp.stack([u[0], 1 - u[0]])
    offsets = jnp.array([-1.0, 1.0]) * u[1] * jnp.sqrt(variance * fractions[::-1] / fractions)
    variances = jnp.stack([u[2], 1 - u[2]]) * (1 - u[1] ** 2) * variance / fractions
    return weight * fractions, mean + offsets, variances


def merge_components(first, second):
    """The inverse of `split_component`. If the first mean is the greater, u[1] is negative."""
    weight = first[0] + second[0]
    fraction, difference = first[0] / weight, second[1] - first[1]
    within = fraction * first[2] + (1 - fraction) * second[2]
    variance = within + fraction * (1 - fraction) * difference**2
    u = [
        fraction,
        difference * jnp.sqrt(fraction * (1 - fraction) / variance),
        fraction * first[2] / within,
    ]
    return (weight, first[1] + (1 - fraction) * difference, variance), jnp.stack(u)


def draw_pair(means, variances):
    """Draw the two components to merge, preferring those that overlap."""
    slots, indexes = np.arange(len(means))[:, None], np.arange(len(means) - 1)
    others = indexes + (indexes >= slots)
    distances = (means[slots] - means[others]) ** 2 / (variances[slots] + variances[others])
    odds = jnp.exp(-distances / 2) + 1e-9
    slot = sample("slot", dist.Categorical(odds.sum(1) / odds.sum()))
    sample("kept", dist.Categorical(odds[slot] / odds[slot].sum()))


def create_split_merge(y):
    """A split puts one component at index `kept` and inserts one at `slot`; a merge inverts it."""

    def get_component(trace, index):
        return [trace[name][index] for name in PARAMETERS]

    def sample_auxiliary(trace):
        k = trace["extra"] + 1
        splits = k == 1 or bool(sample("splits", dist.Bernoulli(0.5)))
        if not splits:
            return draw_pair(trace["means"], trace["variances"])
        kept = sample("kept", dist.DiscreteUniform(0, k - 1))
        sample("slot", dist.DiscreteUniform(0, k))
        u = sample("u", dist.Beta(jnp.array([5.0, 1.5, 3.0]), jnp.array([5.0, 1.5, 3.0])))
        log_densities = compute_log_densities(
            y[:, None], *split_component(get_component(trace, kept), u)
        )
        probability = 1 / (1 + jnp.exp(log_densities[:, 0] - log_densities[:, 1]))
        sample("is_moved", dist.Bernoulli(probability * (trace["labels"] == kept)))

    def split_or_merge(trace, auxiliary):
        k, labels, kept, slot = (
            trace["extra"] + 1,
            trace["labels"],
            auxiliary["kept"],
            auxiliary["slot"],
        )
        reverse = {"kept": kept, "slot": slot}
        if "u" in auxiliary:
            pair, indexes = (
                split_component(get_component(trace, kept), auxiliary["u"]),
                jnp.arange(k + 1),
            )
            source = jnp.minimum(indexes - (indexes > slot), k - 1)
            new = {
                name: jnp.where(
                    indexes == slot, b, jnp.where(source == kept, a, trace[name][source])
                )
                for name, (a, b) in zip(PARAMETERS, pair, strict=True)
            }
            labels = jnp.where(auxiliary["is_moved"], slot, labels + (labels >= slot))
            return new | {"extra": k, "labels": labels}, reverse | {"splits": 0}
        indexes = jnp.arange(k - 1)
        merged, u = merge_components(
            get_component(trace, kept + (kept >= slot)), get_component(trace, slot)
        )
        new = {
            name: jnp.where(indexes == kept, value, trace[name][indexes + (indexes >= slot)])
            for name, value in zip(PARAMETERS, merged, strict=True)
        }
        reverse |= {"u": u, "is_moved": labels == slot} | ({"splits": 1} if k > 2 else {})
        labels = jnp.where(labels == slot, kept, labels - (labels > slot))
        return new | {"extra": k - 2, "labels": labels}, reverse

    return Involution(sample_auxiliary, split_or_merge)


def run_inference(y, seed=0, **options):
    regime = create_gibbs_regime(y)

    class Config(RJMCMCDCC):
        def get_MCMC_inference_regime(self, slp):
            return regime

    return Config(clusters(y), moves=[create_split_merge(y)], **options).run(seed)


def simulate_data(count):
    rng = np.random.default_rng(0)
    return rng.choice([-14.0, -4.0, 3.0, 12.0], count) + rng.normal(0.0, 2.0, count)


def main(quick: bool = False):
    result = (
        run_inference(simulate_data(12), tolerance=0.1)
        if quick
        else run_inference(simulate_data(100))
    )
    print(result.pmf("components"))
    return result


if __name__ == "__main__":
    main()
