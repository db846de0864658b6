"""Method "rjmcmc": chains that move between SLPs, by derived moves or by the user's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from upix.api import SLP, Draws, Estimate, Method, Request, Standings, TraceSampler
from upix_jumps.involutive import MIN_CHAIN_COUNT, Involution, InvolutiveChains
from upix_jumps.kernels import get_kernel
from upix_jumps.tempered import TemperedChains, supports_user_kernel
from upix_methods import Auto
from upix_numerics import validate_counts


@dataclass(frozen=True)
class RJMCMC:
    """Reversible-jump MCMC (Green 1995). An SLP's weight is the fraction of draws in it.

    Args:
        moves: `Involution`s to jump by. With none, moves are derived from the model.
        chains: About how many chains to run. By default that follows from the tolerance.
        sweeps: The least number of sweeps of each chain.
        direct: The method for single SLPs. It measures Z where `moves` do not, and infers each SLP
            if the run has a strategy that needs that.
        reference: Whether derived moves propose from a distribution fitted to the chains' draws,
            or else from the prior.
    """

    moves: Sequence[Involution] = ()
    chains: int | None = None
    sweeps: int = 0
    direct: Method = field(default_factory=Auto)
    reference: bool = True

    def __post_init__(self) -> None:
        moves = (self.moves,) if isinstance(self.moves, Involution) else tuple(self.moves)
        for move in moves:
            if not isinstance(move, Involution):
                raise TypeError(f"moves must be Involution(auxiliary, function), not {move!r}")
        validate_counts({"chains": self.chains}, allows_none=True, chains=MIN_CHAIN_COUNT)
        validate_counts({"sweeps": self.sweeps}, sweeps=0)
        object.__setattr__(self, "moves", moves)

    def choose_sampler(
        self, standings: Standings, waiting: Sequence[SLP], request: Request
    ) -> TraceSampler | None:
        if self.moves:
            return InvolutiveChains(self.moves, self.chains, self.sweeps, self.direct)
        slp = waiting[0]
        has_structure = slp.path or any(site.is_discrete for site in slp.latents)
        if request.needs_slp_estimates or not has_structure:
            return None
        if (kernel := get_kernel(request, slp)) and not supports_user_kernel(slp):
            return None
        return TemperedChains(
            self.chains or 0, self.sweeps, self.reference, bool(request.estimator), kernel
        )

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        return self.direct.advance(slp, state, request)

    def draws(self, slp: SLP, state: Any) -> Draws:
        return self.direct.draws(slp, state)
