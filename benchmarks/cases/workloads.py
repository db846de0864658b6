"""The five workloads of the research prototype."""

import functools

import numpy as np
from scipy import stats

from cases.case import (
    Case,
    System,
    configure_infer,
    configure_peer,
    configure_subclass,
    configure_upix,
    load_example,
)
from queries import Query
from upix_exact import ExactDCC
from upix_kernels import DHMC
from upix_mcmc import MCMCDCC

# The prototype's run lengths.
CHAIN_OPTIONS = {"mcmc_n_chains": 8, "mcmc_n_samples_per_chain": 25_000}


def create_pedestrian(scale: int) -> Case:
    """Above scale 1 the measured distance is 9 km, near the model's maximum."""
    measured, tolerance = (1.1, 0.0007) if scale == 1 else (9.0, 0.01)
    model, reference = load_example("pedestrian").walk(measured), compute_pedestrian_cdf(measured)
    query = Query("start", tuple(reference))

    class Config(load_example("pedestrian_dhmc").Config if scale == 1 else MCMCDCC):
        def get_MCMC_inference_regime(self, slp):
            return DHMC(50, 0.05, 0.15)

    # The prototype's run: the SLPs of one to six steps, with fixed numbers of draws.
    options = {"init_n_samples": 250, "estimate_weight_n_samples": 2**23, "max_iterations": 1}
    options = options | CHAIN_OPTIONS if scale == 1 else {}
    systems = [
        configure_infer(model, query, tolerance=tolerance),
        configure_subclass(Config, model, query, "`MCMCDCC`, DHMC", **options),
    ]
    if scale == 1:
        systems += [configure_peer("Pyro", "sample_pedestrian", measured, query, tolerance)]
    return Case(f"{measured:g} km", systems, reference, tolerance)


def compute_pedestrian_cdf(measured: float, resolution: int = 100) -> dict[float, float]:
    """Return the cdf of the start, by backward recursion over a grid of distances and positions.

    `resolution` is the number of grid points per km.
    """
    distance_count = round((measured + 0.7) * resolution)
    likelihoods = stats.norm.pdf(
        np.arange(distance_count + resolution + 1) / resolution, measured, 0.1
    )
    # The expected likelihood. The first km of positions is absorbing, and the last is padding.
    expected = np.zeros((len(likelihoods), max(distance_count, 3 * resolution) + 2 * resolution))
    expected[:, :resolution] = likelihoods[:, None]
    steps = np.arange(1, resolution + 1)[:, None]
    positions = np.arange(resolution, expected.shape[1] - resolution)
    # The trapezium rule, solved for its term at a step of zero.
    weights = np.append(np.ones(resolution - 1), 0.5) / (2 * resolution - 1)
    for distance in reversed(range(distance_count)):
        rows = distance + steps
        successors = expected[rows, positions + steps] + expected[rows, positions - steps]
        expected[distance, positions] = weights @ successors
    masses = np.cumsum(expected[0, resolution : 4 * resolution])
    return {(i + 1) / resolution: mass / masses[-1] for i, mass in enumerate(masses)}


def create_mixture(scale: int, dataset: tuple[str, str] | None = None) -> Case:
    """`dataset` is a CSV file with a column y, and the probabilities of 1, 2, ... components.

    Without it the data are simulated, and there is no reference.
    """
    example, query = load_example("mixture_split_merge"), Query("components")
    y, reference = example.simulate_data(100 * scale), None
    if dataset and scale == 1:
        y = np.genfromtxt(dataset[0], delimiter=",", names=True)["y"]
        reference = dict(enumerate(map(float, dataset[1].split(",")), 1))
    infer = functools.partial(example.run_inference, y, **CHAIN_OPTIONS if scale == 1 else {})
    systems = (
        configure_infer(example.clusters(y), query),
        configure_upix("`RJMCMCDCC`, split and merge", "subclass", infer, query),
    )
    return Case(f"{len(y)} points", systems, reference)


def create_urn(scale: int) -> Case:
    colours, max_count, tolerance = [0, 1] * 5 * scale, 20, 1e-6
    arguments = load_example("urn").urn(colours, max_count), Query("count")
    systems = (
        configure_infer(*arguments, tolerance=tolerance),
        configure_subclass(ExactDCC, *arguments, tolerance=tolerance),
    )
    return Case(f"{len(colours)} draws", systems, compute_urn_pmf(colours, max_count), tolerance)


def compute_urn_pmf(colours: list[int], max_count: int) -> dict[int, float]:
    """The likelihood depends only on the number of black balls, which is summed out."""
    joint = []
    for count in range(1, max_count + 1):
        blacks = np.arange(count + 1)
        likelihoods = stats.bernoulli.pmf(np.c_[colours], 0.2 + 0.6 * blacks / count).prod(axis=0)
        evidence = stats.binom.pmf(blacks, count, 0.5) @ likelihoods
        joint.append(stats.poisson.pmf(count, 6.0) * evidence)
    return dict(enumerate(np.array(joint) / sum(joint), 1))


def create_airline(method: str, scale: int) -> Case | None:
    """The airline series has one size."""
    system = System(f"`{method.upper()}DCC`", "subclass", "gp:run_to_target", (method,))
    return Case("144 months", [system]) if scale == 1 else None


CASES = {
    "pedestrian": create_pedestrian,
    "mixture": create_mixture,
    "urn": create_urn,
    "gp_smc": functools.partial(create_airline, "smc"),
    "gp_vi": functools.partial(create_airline, "vi"),
}
