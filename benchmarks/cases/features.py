"""Every method, by name and by subclass, on a model that suits it; and the uses of a result."""

import functools

import numpy as np
from scipy import special, stats

from cases.case import Case, System, configure_infer, configure_subclass
from problems import PROBLEMS
from queries import Query
from upix import dist, model, plate, sample
from upix_exact import ExactDCC
from upix_jumps import RJMCMCDCC
from upix_mcmc import MCMCDCC
from upix_smc import SMCDCC
from upix_vi import VIDCC

KERNELS = ("rw", "hmc", "nuts", "agess", "slice")


def create_case(problem_name: str, method: str, subclass: type | None, scale: int) -> Case:
    problem = PROBLEMS[problem_name](scale)
    arguments = problem.model, Query(problem.quantity)
    systems = [configure_infer(*arguments, method=method)]
    systems += [configure_subclass(subclass, *arguments)] if subclass else []
    return Case(f"`{problem_name}`", systems, problem.pmf)


def create_kernel_case(scale: int) -> Case:
    problem = PROBLEMS["nested_logistic"](scale)
    arguments = problem.model, Query(problem.quantity)
    systems = [configure_infer(*arguments, method="mcmc", kernel=kernel) for kernel in KERNELS]
    return Case("`nested_logistic`", systems, problem.pmf)


@model
def hidden_markov(y):
    count = int(sample("states", dist.DiscreteUniform(2, 5)))
    probabilities, transitions = np.ones(count) / count, 0.8 * np.eye(count) + 0.2 / count
    for time, value in enumerate(y):
        state = sample(f"state_{time}", dist.Categorical(probabilities))
        sample(f"y_{time}", dist.Normal(2.0 * state / (count - 1), 0.6), observed=value)
        probabilities = (state == np.arange(count)) @ transitions


def create_exact_case(scale: int) -> Case:
    """The reference is from the forward algorithm."""
    rng, length = np.random.default_rng(0), 50 * scale
    y = rng.normal(rng.integers(3, size=length)[np.cumsum(rng.random(length) < 0.2)], 0.6)
    log_evidences = []
    for count in range(2, 6):
        filtered, log_evidence = np.ones(count) / count, 0.0
        for likelihoods in stats.norm.pdf(y[:, None], np.linspace(0, 2, count), 0.6):
            joint = (0.8 * filtered + 0.2 / count) * likelihoods
            filtered, log_evidence = joint / joint.sum(), log_evidence + np.log(joint.sum())
        log_evidences.append(log_evidence)
    arguments = hidden_markov(y), Query("states")
    systems = configure_infer(*arguments, method="exact"), configure_subclass(ExactDCC, *arguments)
    return Case("hidden Markov model", systems, dict(enumerate(special.softmax(log_evidences), 2)))


@model
def conjugate_mixture(y):
    count = sample("components", dist.DiscreteUniform(1, 5))
    weights = sample("weights", dist.Dirichlet(np.ones(count)))
    with plate("component", count):
        means = sample("means", dist.Normal(0.0, 10.0))
        precisions = sample("precisions", dist.Gamma(1.0, 1.0))
    with plate("point", len(y)):
        label = sample("label", dist.Categorical(weights))
        sample("y", dist.Normal(means[label], precisions[label] ** -0.5), observed=y)


def create_vmp_case(scale: int) -> Case:
    """The method is approximate, so there is no reference."""
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-4.0, 0.0, 6.0], 300 * scale))
    system = configure_infer(conjugate_mixture(y), Query("components"), method="vmp")
    return Case("normal mixture", [system])


def create_result_case(label: str, name: str, scale: int) -> Case:
    system = System(label, "infer", "operations:time_operations", (name, scale))
    return Case(f"×{scale}", [system])


CASES = {
    "importance": functools.partial(create_case, "faint_sources", "importance", None),
    "anneal": functools.partial(create_case, "dose_response", "anneal", None),
    "mcmc": functools.partial(create_case, "meta_analysis", "mcmc", MCMCDCC),
    "kernels": create_kernel_case,
    "exact": create_exact_case,
    "rjmcmc": functools.partial(create_case, "autoregressive_order", "rjmcmc", RJMCMCDCC),
    "smc": functools.partial(create_case, "dose_response", "smc", SMCDCC),
    "vi": functools.partial(create_case, "nested_logistic", "vi", VIDCC),
    "vmp": create_vmp_case,
    "few_slps": functools.partial(create_result_case, "Few SLPs", "polynomial"),
    "many_slps": functools.partial(create_result_case, "Many SLPs", "selection"),
}
