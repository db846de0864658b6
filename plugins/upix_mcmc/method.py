"""Method "mcmc": many chains in each SLP, and an estimator of Z on their draws."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from upix.api import (
    MAX_STORED,
    SLP,
    Capabilities,
    Draws,
    Estimate,
    Evidence,
    Particles,
    Posterior,
    Request,
    Target,
    draw_prior,
    get_plugin_registry,
)
from upix_estimators import (
    Bridge,
    create_estimate,
    estimate_ess,
    flatten_chains,
    get_trivial_draws,
    get_trivial_estimate,
    is_significantly_higher,
    select_particles,
    validate_posterior,
)
from upix_exact import drawn_back, summed_out
from upix_kernels import Chains
from upix_mcmc.defaults import choose_chain_count, complete_kernel, should_use_hmc
from upix_mcmc.history import History
from upix_mcmc.initialization import Initialization, initialize_chains
from upix_mcmc.regime import MCMCSteps
from upix_methods import AnnealedEvidence
from upix_numerics import validate_counts

_MAX_R_HAT = 1.05
# Above this R-hat the draws are discarded. The second is for chains initialized in the posterior.
_RESTART_R_HAT, _INITIALIZED_RESTART_R_HAT = 1.15, 1.6
_INITIAL_EVIDENCE_EFFORT = 5e6
_MAX_CHAIN_COUNT, _MAX_ELEMENT_COUNT = 2**14, 2**18


class DiagnosticsSnapshot(NamedTuple):
    """The diagnostics at the last doubling of the chains' length."""

    steps: int
    r_hat: float
    effective_size: float


@dataclass(frozen=True)
class MCMCState:
    start: Initialization
    history: History
    particles: Particles
    kernel_state: Any = None
    with_gradients: bool = False
    #: The effort spent on `history`, and on `evidence`.
    chain_effort: float = 0.0
    evidence_effort: float = 0.0
    evidence: Evidence | None = None
    snapshot: DiagnosticsSnapshot | None = None
    #: True once doubling the length did not help, since each chain stays in its initial mode.
    is_stuck: bool = False
    #: True once bridge sampling was found to underestimate Z, relative to annealing.
    anneals_evidence: bool = False
    #: Whether the chains run on the SLP with its cheap discrete sites marginalized.
    is_marginalized: bool = False

    @property
    def is_reliable(self) -> bool:
        return self.is_stuck or (self.history.r_hat <= _MAX_R_HAT and not self.history.has_drift)

    def to_posterior(self) -> Posterior:
        """Return the draws in independent groups: chains, or islands if they have not mixed."""
        has_mixed = self.history.r_hat < _MAX_R_HAT and not self.is_stuck
        return flatten_chains(self.history.trace, None if has_mixed else self.start.islands)


@dataclass(frozen=True)
class MCMC:
    """Vectorised chains, initialized by a short SMC run, warmed up, and extended as needed.

    Args:
        kernel: A name or a kernel, such as `MCMCSteps`. By default the run's, or one per block.
        chains: By default 4 to 128, by the cost of the density, and more if they stay in modes.
        steps: The steps of each chain on the first visit, and the minimum on later ones.
        warmup: Steps of adaptation before those.
        start: Values of latents at which all chains begin, in the SLPs where they are possible.
        estimator: By default the run's, or else bridge sampling, checked against annealing.
    """

    kernel: Any = None
    chains: int | None = None
    steps: int | None = None
    warmup: int | None = None
    start: Mapping[str, Any] | None = None
    estimator: Any = None

    def __post_init__(self) -> None:
        validate_counts(vars(self), allows_none=True, chains=2, steps=8, warmup=0)
        for kind in ("kernel", "estimator"):
            if (choice := getattr(self, kind)) is not None:
                object.__setattr__(self, kind, get_plugin_registry().resolve(kind, choice))

    def advance(
        self, slp: SLP, state: MCMCState | None, request: Request
    ) -> tuple[MCMCState | None, Estimate]:
        if trivial := get_trivial_estimate(slp):
            return None, trivial
        if state and not state.is_reliable:
            # The loop overestimates the remaining effort of an unreliable SLP.
            request = replace(request, expected_remaining_cost=request.effort)
        kernel = self.kernel or request.kernel
        # A regime, a proposal or `start` may name discrete sites, which cannot be marginalized.
        can_marginalize = not self.start and (not kernel or Capabilities.of(kernel).continuous_only)
        reduced = summed_out(slp) if can_marginalize else slp
        visit = _Visit(self, reduced, request)
        if state and state.history.steps:
            state, estimate = visit.continue_chains(state)
        else:
            state, estimate = visit.start_chains(self.chains or choose_chain_count(reduced))
        return state and replace(state, is_marginalized=reduced is not slp), estimate

    def draws(self, slp: SLP, state: MCMCState | None) -> Draws:
        if state is None:
            return get_trivial_draws(slp)
        posterior, history = flatten_chains(state.history.trace), state.history
        values = (summed_out(slp) if state.is_marginalized else slp).space.constrain(
            posterior.particles.position
        )
        draws = Draws(values, posterior.weights, history.chain_count if history.steps else None)
        return drawn_back(slp, draws) if state.is_marginalized else draws


class _Visit:
    def __init__(self, method: MCMC, slp: SLP, request: Request) -> None:
        self.method, self.slp, self.request = method, slp, request
        self.meter, self.rng = request.meter(), request.rng()
        self.target = Target.of(slp, self.meter)
        self.kernel = method.kernel or request.kernel
        self.estimator = method.estimator or request.estimator

    def start_chains(
        self, chain_count: int, stuck: MCMCState | None = None
    ) -> tuple[Any, Estimate]:
        """Initialize, warm up and run `chain_count` chains, which replace those of `stuck`."""
        method, slp = self.method, self.slp
        if isinstance(self.kernel, MCMCSteps):
            self.kernel.check_coverage(self.target)
        log_evidence_threshold = -math.inf if method.steps else self.request.log_evidence_threshold
        start = initialize_chains(
            slp, chain_count, method.start, log_evidence_threshold, self.meter, self.rng
        )
        if isinstance(start, Estimate):
            return (stuck, self._create_estimate(stuck)) if stuck else (None, start)
        history, positions = History.create(start.particles), start.positions
        state = MCMCState(replace(start, positions=None), history, start.particles)
        if (
            start.evidence
            and (start.log_upper_bound or start.evidence.log_evidence) < log_evidence_threshold
        ):
            provisional = create_estimate(
                replace(start.evidence, reliable=False), 1, self.meter.cost, "anneal"
            )
            return state, replace(
                provisional, log_upper_bound=start.log_upper_bound or provisional.log_upper_bound
            )

        if not self.kernel and should_use_hmc(self.target, start):
            state = replace(state, with_gradients=True)
        steps = method.steps or max(32, 512 // chain_count)
        if positions is None:
            min_warmup = 60 if state.with_gradients or self.kernel else 36
        else:
            min_warmup = 24 if chain_count >= 32 else 48
        warmup = max(min_warmup, steps // 50, Capabilities.of(self.kernel).least_warmup)
        warmup = warmup if method.warmup is None else method.warmup
        chains = self._create_chains(state, warmup + steps)
        if method.start and positions is None:
            # Identical chains give no scale. The prior's is too wide, which adapts quickly.
            chains.tune(
                slp.space.unconstrain(
                    draw_prior(slp.latents, max(64, 2**14 // slp.space.dimension), self.rng)
                )
            )
        if warmup:
            chains.warm_up(warmup, positions)
        elif positions is not None:
            chains.tune(positions)
        if stuck:
            # The ESS of stuck chains comes from their initialization, so its cost counts.
            state = replace(state, is_stuck=True, anneals_evidence=stuck.anneals_evidence)
            state = replace(state, chain_effort=self.meter.cost)
        state = self._run_chains(state, chains, steps)
        validate_posterior(slp, flatten_chains(state.history.trace), self.rng)
        if state.anneals_evidence and start.evidence and start.evidence.reliable:
            # An SMC initialization of this size estimates Z as well as a separate run would.
            state = replace(
                state, evidence=start.evidence, evidence_effort=_INITIAL_EVIDENCE_EFFORT
            )
            return state, self._create_estimate(state)
        return self._finish_visit(
            state, stuck.evidence_effort * 2 if stuck else _INITIAL_EVIDENCE_EFFORT
        )

    def continue_chains(self, state: MCMCState) -> tuple[Any, Estimate]:
        """Extend the chains, or restart them if they have not converged or are stuck."""
        history, dimension = state.history, self.slp.space.dimension
        chain_growth, evidence_growth = self._allocate_effort(state)
        max_chain_count = min(_MAX_CHAIN_COUNT, _MAX_ELEMENT_COUNT // dimension)
        if state.is_stuck and 2 * history.chain_count <= max_chain_count and chain_growth > 1.1:
            factor = 2 ** math.ceil(math.log2(np.clip(chain_growth, 4, 16)))
            return self.start_chains(min(factor * history.chain_count, max_chain_count), state)

        # A high R-hat of chains initialized in the posterior means short chains, not bias.
        is_initialized = (
            state.start.islands is not None or state.start.laplace_ess_fraction is not None
        )
        max_r_hat = _INITIALIZED_RESTART_R_HAT if is_initialized else _RESTART_R_HAT
        needs_restart = (history.r_hat > max_r_hat or history.has_drift) and not state.is_stuck
        # Chains with a high R-hat may be stuck, so their growth is limited until a recheck.
        growth = (
            2.0 if needs_restart else min(chain_growth, 8.0 if history.r_hat > 1.02 else math.inf)
        )
        steps = max(
            math.ceil(history.steps * (growth - (not needs_restart))), self.method.steps or 8
        )
        remaining_ratio = self.request.expected_remaining_cost / max(self.request.effort, 1.0)
        chains = self._create_chains(state, steps * max(remaining_ratio, 1.0))
        if self.method.warmup != 0 and steps >= history.steps:
            # Diminishing adaptation: at doubling intervals, to all draws so far.
            if needs_restart:
                chains.warm_up(max(history.steps, 48))
            # The sample covariance needs about this ESS to improve on the Laplace fit.
            elif (
                state.start.laplace_ess_fraction is None
                or history.effective_size > 4 * dimension**2
            ):
                posterior = select_particles(flatten_chains(history.trace), max_count=8192)
                chains.tune(posterior.particles.position)
                chains.adapt_step_sizes(12)
        if needs_restart:
            state = replace(state, history=History.create(chains.particles), chain_effort=0.0)
        state = self._detect_stuck_chains(self._run_chains(state, chains, steps))
        return self._finish_visit(state, state.evidence_effort * evidence_growth)

    def _allocate_effort(self, state: MCMCState) -> tuple[float, float]:
        """Return the growth factors of the effort on the chains and on Z, by their variances."""
        growth = 1 + self.request.effort / (state.chain_effort + state.evidence_effort)
        if not state.evidence:
            return growth, 1.0
        if not state.is_reliable:
            # R-hat² − 1 falls as one over the length.
            return float(np.clip((state.history.r_hat**2 - 1) / 0.075, 2, 4)), 1.0
        if not state.evidence.reliable:
            return math.sqrt(growth), 2 * growth
        variances = np.array([1 / state.history.effective_size, state.evidence.log_evidence_se**2])
        chain_growth, evidence_growth = np.maximum(
            growth * variances / variances.max(), growth**0.5
        )
        return float(chain_growth), float(evidence_growth)

    def _create_chains(self, state: MCMCState, expected_step_count: float) -> Chains:
        kernel = complete_kernel(self.kernel, self.slp, state.with_gradients)
        return Chains(
            kernel,
            self.target,
            state.particles,
            self.meter,
            self.rng,
            state.kernel_state,
            expected_step_count,
        )

    def _run_chains(self, state: MCMCState, chains: Chains, steps: int) -> MCMCState:
        start_cost, dimension = self.meter.cost, self.slp.space.dimension
        # Enough draws for the tolerance, even in high dimensions.
        max_draw_count = int(
            np.clip(self.request.tolerance**-2, MAX_STORED / dimension, 4 * MAX_STORED / dimension)
        )
        history = state.history.extend(chains, steps, min(max_draw_count, MAX_STORED // 8))
        # The cost per step is held constant, since the loop treats effort as chain length.
        effort = state.chain_effort + self.meter.cost - start_cost
        if state.history.steps:
            effort = state.chain_effort * history.steps / state.history.steps
        return replace(
            state,
            history=history,
            particles=chains.particles,
            kernel_state=chains.state,
            chain_effort=effort,
            snapshot=state.snapshot
            or DiagnosticsSnapshot(history.steps, history.r_hat, history.effective_size),
        )

    def _detect_stuck_chains(self, state: MCMCState) -> MCMCState:
        """Set `is_stuck` if doubling the length improved neither R-hat nor the ESS."""
        history, snapshot = state.history, state.snapshot
        if not snapshot or history.steps < 2 * snapshot.steps:
            return state
        is_r_hat_stalled = history.r_hat**2 - 1 > max(0.75 * (snapshot.r_hat**2 - 1), 0.01)
        is_ess_stalled = (
            history.effective_size < 1.3 * snapshot.effective_size and history.r_hat < math.inf
        )
        can_add_chains = state.start.islands is not None and not self.method.chains
        return replace(
            state,
            snapshot=DiagnosticsSnapshot(history.steps, history.r_hat, history.effective_size),
            is_stuck=state.is_stuck or (is_r_hat_stalled and is_ess_stalled and can_add_chains),
        )

    def _finish_visit(self, state: MCMCState, effort: float) -> tuple[MCMCState, Estimate]:
        if self.request.needs_evidence or self.estimator:
            start_cost = self.meter.cost
            state = self._estimate_evidence(state, effort)
            state = replace(state, evidence_effort=max(effort, self.meter.cost - start_cost))
        return state, self._create_estimate(state)

    def _estimate_evidence(self, state: MCMCState, effort: float) -> MCMCState:
        posterior = select_particles(
            state.to_posterior(), max_count=int(np.clip(effort / 1e3, 2**12, 2**18))
        )
        arguments = self.slp, posterior, effort, self.meter, self.rng
        if self.estimator:
            return replace(state, evidence=self.estimator.estimate(*arguments))
        if not state.anneals_evidence:
            bridged, annealed = Bridge().estimate(*arguments), state.start.evidence
            if not annealed or not _prefers_annealing(bridged, annealed, state.is_stuck):
                return replace(state, evidence=bridged)
        annealed = AnnealedEvidence().estimate(*arguments)
        # The initialization's estimate is noisy, so this larger run decides.
        if state.anneals_evidence or _prefers_annealing(bridged, annealed, state.is_stuck):
            return replace(state, evidence=annealed, anneals_evidence=True)
        return replace(state, evidence=bridged, start=replace(state.start, evidence=annealed))

    def _create_estimate(self, state: MCMCState) -> Estimate:
        history, effort = state.history, state.chain_effort + state.evidence_effort
        ess, doubts = history.effective_size, []
        if state.is_stuck:
            ess = min(ess, estimate_ess(select_particles(state.to_posterior(), max_count=2**16)))
            doubts.append(
                "chains stay in the modes they start in, so the modes' weights come from "
                'annealing; kernel="tempering" moves between them'
            )
        elif history.r_hat > _MAX_R_HAT:
            doubts.append(f"chains disagree (R-hat {history.r_hat:.2f}); try another kernel")
        elif history.has_drift:
            doubts.append("chains are still drifting; lengthen the warm-up")
        if history.info.diverged > 0.002 * history.steps * history.chain_count:
            doubts.append(f"{history.info.diverged:.0f} steps diverged; reparameterise the model")
        is_reliable = state.is_reliable
        if state.evidence:
            evidence = replace(state.evidence, reliable=state.evidence.reliable and is_reliable)
            estimate = create_estimate(evidence, ess, effort, "mcmc")
        else:
            estimate = Estimate(
                None, 0.0, ess, effort, None if is_reliable else 0.0, {"method": "mcmc"}
            )
        kernel = complete_kernel(self.kernel, self.slp, state.with_gradients)
        diagnostics = {
            **estimate.diagnostics,
            **history.get_diagnostics(),
            **Capabilities.of(kernel).report(state.kernel_state),
        }
        return replace(estimate, diagnostics=diagnostics, doubts=tuple(doubts))


def _prefers_annealing(bridged: Evidence, annealed: Evidence, is_stuck: bool) -> bool:
    """Return whether the annealed estimate should replace that of bridge sampling."""
    return is_significantly_higher(annealed, bridged) or (is_stuck and not bridged.reliable)
