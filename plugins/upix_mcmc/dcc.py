"""MCMC in the subclass style."""

from __future__ import annotations

import itertools
import math
import sys
from typing import Any

import jax
import numpy as np

from upix import DCC, SLP, Model, Result
from upix.api import Kernel, Meter, Path, create_generator, get_plugin_registry, run_with_values
from upix_estimators import (
    PriorProposal,
    PriorSampling,
    WeightedSample,
    extend_sample,
    get_trivial_estimate,
)
from upix_mcmc.method import MCMC
from upix_numerics import validate_counts

# An SLP whose weight is below this fraction of the tolerance is initially inactive.
_NEGLIGIBLE_FRACTION = 0.01
_MINIMUM_COUNTS = {
    "init_n_samples": 1,
    "init_estimate_weight_n_samples": 1,
    "mcmc_n_chains": 2,
    "mcmc_n_samples_per_chain": 8,
    "estimate_weight_n_samples": 1,
    "max_iterations": 1,
}


class MCMCDCC[T](DCC[T]):
    """The loop of `upix.infer` with method "mcmc". Override any step, and call `run(key)`.

    Takes the keywords of `upix.infer` and those below, each of which becomes an attribute. An
    omitted keyword is chosen automatically.

    Args:
        verbose: 0 is silent, 1 shows progress, and 2 also reports each SLP's chains at the end.
        init_n_samples: The first SLPs are those of this many runs from the prior.
        init_estimate_weight_n_samples: Prior draws for an initial estimate of each Z. Negligible
            SLPs are then initially inactive.
        mcmc_n_chains: Chains in each SLP.
        mcmc_n_samples_per_chain: The minimum number of steps of each chain on a visit.
        estimate_weight_n_samples: Estimate Z from this many prior draws.
        max_iterations: The maximum number of rounds of visits.
        parallelisation: An executor, or its name.
    """

    def __init__(
        self,
        model: Model,
        *,
        verbose: int = 1,
        init_n_samples: int | None = None,
        init_estimate_weight_n_samples: int | None = None,
        mcmc_n_chains: int | None = None,
        mcmc_n_samples_per_chain: int | None = None,
        estimate_weight_n_samples: int | None = None,
        max_iterations: int | None = None,
        parallelisation: Any = None,
        **options: Any,
    ) -> None:
        validate_counts(locals(), allows_none=True, **_MINIMUM_COUNTS)
        self.verbose = verbose
        self.init_n_samples = init_n_samples
        self.init_estimate_weight_n_samples = init_estimate_weight_n_samples
        self.mcmc_n_chains = mcmc_n_chains
        self.mcmc_n_samples_per_chain = mcmc_n_samples_per_chain
        self.estimate_weight_n_samples = estimate_weight_n_samples
        self.max_iterations = max_iterations or math.inf
        implied_options: dict[str, Any] = {
            "method": MCMC(chains=mcmc_n_chains, steps=mcmc_n_samples_per_chain)
        }
        if estimate_weight_n_samples:
            implied_options["estimator"] = PriorSampling(draws=estimate_weight_n_samples)
        if parallelisation is not None:
            implied_options["executor"] = parallelisation
        if conflicts := sorted(implied_options.keys() & options.keys()):
            raise TypeError(f"{conflicts[0]}= is set by this class's own keywords; leave one out.")
        super().__init__(model, **{"progress": bool(verbose), **implied_options, **options})
        self._regimes: dict[Path, Kernel | None] = {}

    def get_MCMC_inference_regime(self, slp: SLP) -> Any:
        """Return the kernel for `slp`, such as an `MCMCSteps`, or its name. None is the default."""
        return super().kernel_for(slp)

    def kernel_for(self, slp: SLP) -> Kernel | None:
        # Cached: a regime that holds a new lambda would be recompiled on every visit.
        if slp.path not in self._regimes:
            regime = self.get_MCMC_inference_regime(slp)
            self._regimes[slp.path] = regime and get_plugin_registry().resolve("kernel", regime)
        return self._regimes[slp.path]

    def initialise_active_slps(
        self, active_slps: list[SLP], inactive_slps: list[SLP], rng_key: jax.Array
    ) -> None:
        rng = create_generator(*np.asarray(jax.random.key_data(rng_key)).tolist())
        slps: list[SLP] = []
        if self.init_n_samples:
            runs = (run_with_values(self.registry, {}, rng)[0] for _ in range(self.init_n_samples))
            slps += {slp.path: slp for slp in runs if slp.ending != "truncated"}.values()
            del slps[self.settings.max_slps :]
        else:
            super().initialise_active_slps(slps, inactive_slps, rng_key)
        if self.init_estimate_weight_n_samples and slps:
            draw_count = self.init_estimate_weight_n_samples
            low, high = np.array([_bound_log_evidence(slp, draw_count, rng) for slp in slps]).T
            threshold = low.max() + math.log(_NEGLIGIBLE_FRACTION * self.settings.tolerance)
            inactive_slps += itertools.compress(slps, high < threshold)
            slps = list(itertools.compress(slps, ~(high < threshold)))
        active_slps += slps

    def run(self, seed: int | jax.Array = 0) -> Result:
        result = super().run(seed)
        for slp in result.slps if self.verbose >= 2 else ():
            if "r_hat" in (diagnostics := slp.diagnostics):
                print(
                    f"{slp.label}: weight {slp.weight:.4g}, R-hat {diagnostics['r_hat']:.3f}, "
                    f"effective size {diagnostics['effective_size']:.0f}, "
                    f"acceptance {diagnostics['acceptance']:.2f}",
                    file=sys.stderr,
                )
        return result


def _bound_log_evidence(slp: SLP, draw_count: int, rng: np.random.Generator) -> tuple[float, float]:
    """Return heuristic lower and upper bounds on log Z, from `draw_count` prior draws."""
    if trivial := get_trivial_estimate(slp):
        return trivial.log_evidence or 0.0, trivial.log_evidence or 0.0
    evidence = extend_sample(
        slp, PriorProposal(), WeightedSample(), math.inf, Meter(), rng, max_count=draw_count
    ).estimate_evidence()
    # The rule of three: a region without a draw has a prior mass below about 3 / `draw_count`.
    log_missed_bound = math.log(3 / draw_count) + slp.densities.log_likelihood_bound
    value, margin = evidence.log_evidence, 3 * evidence.log_evidence_se
    return value - margin, float(np.logaddexp(value + margin, log_missed_bound))
