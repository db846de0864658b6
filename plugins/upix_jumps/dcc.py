"""Reversible jumps in the subclass style."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from upix import Model
from upix_jumps.involutive import Involution
from upix_jumps.method import RJMCMC
from upix_mcmc import MCMCDCC

_MIN_CHAIN_COUNT = 120


class RJMCMCDCC[T](MCMCDCC[T]):
    """`MCMCDCC`, with chains that move between SLPs by `moves`, or by derived moves.

    Errors come from the spread between chains, so few long chains are run as many short ones:
    `mcmc_n_chains` × `mcmc_n_samples_per_chain` is the least number of steps in all.
    """

    @property
    def needs_slp_estimates(self) -> bool:
        """Derived moves would leave a regime unused."""
        return type(self).get_MCMC_inference_regime is not MCMCDCC.get_MCMC_inference_regime

    def __init__(self, model: Model, *, moves: Sequence[Involution] = (), **options: Any) -> None:
        super().__init__(model, **options)
        method = RJMCMC(moves)
        if self.mcmc_n_chains or self.mcmc_n_samples_per_chain:
            given_count = self.mcmc_n_chains or _MIN_CHAIN_COUNT
            step_count = given_count * (self.mcmc_n_samples_per_chain or 0)
            # A sweep has a fixed cost for each SLP, and each chain has a burn-in. As many chains
            # as sweeps make both of these grow only as the root of `step_count`.
            balanced_count = math.isqrt(step_count) if moves else 0
            chain_count = max(given_count, _MIN_CHAIN_COUNT, balanced_count)
            method = RJMCMC(moves, chain_count, math.ceil(step_count / chain_count))
        self.strategies["method"] = method
        self.settings = replace(self.settings, method=method)
