"""Method "vi"."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import optax

from upix import ModelError
from upix.api import (
    MAX_STORED,
    SLP,
    Draws,
    Estimate,
    Evidence,
    Posterior,
    Request,
    Target,
    on_accelerator,
    validate_slp,
)
from upix_estimators import (
    IMPOSSIBLE,
    POSITION,
    MixtureProposal,
    WeightedSample,
    create_estimate,
    draw_prior_positions,
    extend_sample,
    get_trivial_draws,
    get_trivial_estimate,
)
from upix_exact import Exact, drawn_back, summed_out
from upix_numerics import StudentMixture, validate_counts
from upix_vi.evidence import (
    ELBO,
    ELBOEstimate,
    adapt_proposal,
    estimate_evidence_with_tail,
    fit_to_modes,
)
from upix_vi.gradient_steps import GuideState
from upix_vi.guides import AffineMap, Family, Flow, FullRank, Guide, MeanField
from upix_vi.multistart import Multistart, create_mean_field_trainer, estimate_elbos, run_multistart
from upix_vi.programs import GuideProgram
from upix_vi.training import Trainer

_GUIDES: dict[str, Guide] = {"meanfield": MeanField(), "fullrank": FullRank(), "flow": Flow()}
# A full-rank guide has d² / 2 parameters, which beyond this train too slowly.
_MAX_FULL_RANK_DIMENSION = 64
# Above this Pareto k the weights have infinite variance (Vehtari et al. 2024).
_MAX_PARETO_K = 0.5
# A guide tends to be underdispersed. Detecting that needs many draws and a high ESS per draw.
_MIN_DRAW_COUNT, _MIN_ESS, _MIN_ESS_FRACTION = 4096, 1000, 0.8
_DEGENERATE_WEIGHTS_MESSAGE = (
    "The guide's importance weights are too uneven to give Z. Try a richer guide, more restarts, "
    'or method "auto".'
)


@dataclass(frozen=True)
class VIState:
    guide_state: GuideState
    multistart: Multistart
    steps: int = 0
    step_effort: float = 0.0
    is_trained: bool = False
    elbo: ELBOEstimate = field(default_factory=ELBOEstimate)
    #: The guide's draws with importance weights, and with equal weights for estimator "elbo".
    guide_sample: WeightedSample = field(default_factory=WeightedSample)
    unweighted_sample: WeightedSample = field(default_factory=WeightedSample)
    #: Replaces a guide that is unreliable as an importance proposal.
    proposal: StudentMixture | None = None
    mixture_sample: WeightedSample = field(default_factory=WeightedSample)
    effort: float = 0.0
    sample_effort: float = 0.0

    @property
    def weighted_sample(self) -> WeightedSample:
        return self.mixture_sample if self.mixture_sample.batches else self.guide_sample


@dataclass(frozen=True, kw_only=True)
class VI:
    """A guide for each SLP, truncated to it and trained on the ELBO (Reichelt et al. 2022).

    Z and the draws come from importance sampling with the guide. Where the weights or another
    restart show that the guide misses mass, it is replaced by a mixture fitted to its draws.

    Attributes:
        guide: "meanfield", "fullrank", "flow", a `Guide`, or a function that uses `param`.
            "auto" is full-rank up to 64 coordinates and mean-field beyond.
        optimiser: Any optax optimiser. By default Adam, with steps relative to the guide's spread.
        steps: The steps of the first visit. Later ones add more, until the ELBO stops rising.
        draws_per_step: At least 32 are used where the SLP has a boundary or no gradient.
        restarts: The starting points tried at once: 8, or on an accelerator 64.
    """

    guide: str | Guide | Callable[..., Any] = "auto"
    optimiser: optax.GradientTransformation | None = None
    steps: int = 100
    draws_per_step: int = 4
    restarts: int = field(default_factory=lambda: 64 if on_accelerator() else 8)

    def __post_init__(self) -> None:
        validate_counts(vars(self), steps=1, draws_per_step=1, restarts=1)
        guide, names = self.guide, ["auto", *_GUIDES]
        is_name = isinstance(guide, str) and guide in names
        if not (is_name or isinstance(guide, Guide) or callable(guide)) or isinstance(guide, type):
            raise ValueError(f"guide must be one of {names}, a Guide or a function, not {guide!r}")
        if not isinstance(self.optimiser, optax.GradientTransformation | optax.MultiSteps | None):
            raise ValueError(f"optimiser must be like optax.adam(0.05), not {self.optimiser!r}")

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        if trivial := get_trivial_estimate(slp):
            return None, _add_exact_elbo(trivial)
        if slp.space.is_discrete.all():
            state, exact = Exact().advance(slp, state, replace(request, estimator=None))
            return state, _add_exact_elbo(exact)
        slp = summed_out(slp)
        if discrete := next((site for site in slp.latents if site.is_discrete), None):
            raise ModelError(
                f'Method "vi" cannot infer the discrete site {discrete.name!r}, which cannot be '
                f'summed out. Branch on it with int(...), or use method "auto".{discrete.source}'
            )
        visit = _Visit(self, slp, request)
        state = visit.continue_training(state) if state else visit.start_training()
        return (state, visit.create_estimate(state)) if state else (None, IMPOSSIBLE)

    def draws(self, slp: SLP, state: Any) -> Draws:
        if not slp.space.dimension:
            return get_trivial_draws(slp)
        if slp.space.is_discrete.all():
            return Exact().draws(slp, state)
        is_unweighted = bool(state.unweighted_sample.batches)
        sample = state.unweighted_sample if is_unweighted else state.weighted_sample
        return drawn_back(slp, sample.constrain(summed_out(slp)))

    def create_family(self, slp: SLP) -> Family:
        guide = self.guide
        if guide == "auto":
            guide = "fullrank" if slp.space.dimension <= _MAX_FULL_RANK_DIMENSION else "meanfield"
        if isinstance(guide, str):
            return _GUIDES[guide].family(slp)
        return (guide if isinstance(guide, Guide) else GuideProgram(guide)).family(slp)


def _add_exact_elbo(exact: Estimate) -> Estimate:
    """Report an exact log Z as the ELBO too."""
    diagnostics = {**exact.diagnostics, "elbo": exact.log_evidence, "elbo_se": 0.0}
    return replace(exact, diagnostics=diagnostics)


class _Visit:
    def __init__(self, method: VI, slp: SLP, request: Request) -> None:
        self.method, self.slp, self.request = method, slp, request
        # No expected cost: a visit runs many programs, and each would be compiled for all of it.
        self.meter, self.rng = replace(request, expected_remaining_cost=0.0).meter(), request.rng()
        self.trainer = Trainer(slp, method.create_family(slp), self.meter, self.rng)
        self.uses_elbo = isinstance(request.estimator, ELBO)

    def start_training(self) -> VIState | None:
        multistart = run_multistart(self.slp, self.method.restarts, self.meter, self.rng)
        return self._train_from_multistart(multistart) if multistart else None

    def continue_training(self, state: VIState) -> VIState:
        effort = self.request.effort
        if not state.is_trained:
            state = self._train_further(state, effort)
        if self.uses_elbo:
            return self._sample_guide(state, effort - self.meter.cost)
        if not state.proposal and self._is_guide_reliable(state):
            state = self._sample_guide(state, effort - self.meter.cost, _MIN_DRAW_COUNT)
            if self._is_guide_reliable(state):
                return state
        return self._sample_mixture(state, max(effort - self.meter.cost, effort / 4))

    def create_estimate(self, state: VIState) -> Estimate:
        elbo, sample = state.elbo, state.weighted_sample
        evidence, ess = estimate_evidence_with_tail(sample), sample.effective_size
        diagnostics = {
            "elbo": elbo.value,
            "elbo_se": elbo.standard_error,
            "importance_log_evidence": evidence.log_evidence,
            **evidence.diagnostics,
            "guide_pareto_k": state.guide_sample.estimate_evidence().diagnostics["pareto_k"],
            "guide_inside": elbo.inside_count / elbo.draw_count,
            "steps": state.steps,
        }
        if self.uses_elbo:
            # Further training might close the gap to log Z.
            error, diagnostics = elbo.standard_error, {"method": "vi", **diagnostics}
            bound = None if state.is_trained else evidence.log_evidence + 2 + 3 * error
            effort = state.sample_effort if state.is_trained else state.effort
            return Estimate(elbo.value, error, elbo.inside_count, effort, bound, diagnostics)
        is_reliable = evidence.reliable and state.multistart.has_converged and ess >= _MIN_ESS
        if is_reliable and not state.mixture_sample.batches:
            is_reliable = self._is_guide_reliable(state)
        if is_reliable and self.request.estimator:
            evidence = self._run_estimator(state)
        is_reliable = is_reliable and evidence.reliable
        evidence = replace(evidence, reliable=is_reliable, diagnostics=diagnostics)
        effort = state.sample_effort if evidence.reliable else state.effort
        doubts = (_DEGENERATE_WEIGHTS_MESSAGE,) if state.proposal and not evidence.reliable else ()
        return replace(create_estimate(evidence, ess, effort, "vi"), doubts=doubts)

    def _train_from_multistart(self, multistart: Multistart) -> VIState:
        slp = self.slp
        if self.trainer.family.is_standard:
            guide_state = self.trainer.init_guides(multistart.guides.take([0]).affine_map)
        else:
            shape = (self.method.restarts, slp.space.dimension)
            guide_state = self.trainer.init_guides(AffineMap(np.zeros(shape), np.ones(shape)))
        state = self._train(VIState(guide_state, multistart), self.method.steps)
        if len(guide_state.affine_map.centre) > 1:
            best = int(estimate_elbos(self.trainer, state.guide_state).argmax())
            state = replace(state, guide_state=state.guide_state.take([best]))
        state = self._sample_guide(state, 0.0)
        if not state.guide_sample.batches:
            raise ModelError(
                f"No draw of the guide for {slp} is on the path. Start the guide inside it, or "
                "give the optimiser a smaller learning rate."
            )
        validate_slp(slp, state.guide_sample.constrain(slp).values)
        gap = state.guide_sample.estimate_evidence().log_evidence - state.elbo.value
        return replace(state, is_trained=multistart.has_converged and gap < 0.01)

    def _train_further(self, state: VIState, effort: float) -> VIState:
        """Train further and, if the restarts reached different modes, run more restarts."""
        restart_count = 2 * self.method.restarts
        if not state.multistart.has_converged:
            repeated = run_multistart(self.slp, restart_count, self.meter, self.rng)
            state = replace(state, multistart=state.multistart.merge(repeated or state.multistart))
            if not state.multistart.has_converged:
                restarted = self._train_from_multistart(state.multistart)
                return replace(restarted, effort=restarted.effort + state.effort)
        steps = int(np.clip(0.6 * effort / state.step_effort, state.steps / 2, 4 * state.steps))
        trained = self._train(state, max(steps, 1))
        trained = self._sample_guide(trained, min(effort, state.effort) / 8)
        gain = trained.elbo.value - state.elbo.value
        gain_error = state.elbo.standard_error * math.sqrt(2)
        has_diverged = not gain > -1 - 4 * gain_error
        return replace(state if has_diverged else trained, is_trained=not gain > 0.02 + gain_error)

    def _train(self, state: VIState, steps: int) -> VIState:
        method, start_cost = self.method, self.meter.cost
        guide_state = self.trainer.train(
            state.guide_state, steps, method.draws_per_step, method.optimiser
        )
        step_effort = (self.meter.cost - start_cost) / steps
        effort = state.effort + self.meter.cost
        return VIState(
            guide_state, state.multistart, state.steps + steps, step_effort, effort=effort
        )

    def _sample_guide(self, state: VIState, effort: float, batch_size: int = 256) -> VIState:
        start_cost = self.meter.cost
        max_batch_size = max(256, min(2**14, 2**20 // self.slp.space.dimension))

        def draw_batch(carry: tuple[VIState, int]) -> tuple[VIState, int]:
            (state, batch_size), batch_start_cost = carry, self.meter.cost
            (positions,), (log_weights,) = self.trainer.sample(state.guide_state, batch_size)
            guide_sample = state.guide_sample.extend({POSITION: positions}, log_weights, self.rng)
            state = replace(state, elbo=state.elbo.extend(log_weights), guide_sample=guide_sample)
            if self.uses_elbo:
                uniform_log_weights = np.where(log_weights > -np.inf, 0.0, -np.inf)
                unweighted_sample = state.unweighted_sample.extend(
                    {POSITION: positions}, uniform_log_weights, self.rng
                )
                state = replace(state, unweighted_sample=unweighted_sample)
            if (remaining := effort - (self.meter.cost - start_cost)) <= 0:
                return state, 0
            next_size = batch_size * remaining / (self.meter.cost - batch_start_cost)
            return state, int(np.clip(next_size, 256, max_batch_size))

        state, _ = self.meter.run_while(
            lambda carry: carry[1], draw_batch, (state, batch_size), self.rng
        )
        return self._add_sample_effort(state, start_cost)

    def _is_guide_reliable(self, state: VIState) -> bool:
        """Return whether the guide passes the diagnostics for an importance proposal."""
        evidence = state.guide_sample.estimate_evidence()
        ess_fraction = state.guide_sample.effective_size / state.elbo.inside_count
        has_light_tail = ess_fraction > 0.99 or evidence.diagnostics["pareto_k"] < _MAX_PARETO_K
        if ess_fraction < _MIN_ESS_FRACTION or not has_light_tail:
            return False
        if not self.trainer.family.is_standard:
            # A guide program may have zero density on part of the posterior.
            mean_field_trainer = create_mean_field_trainer(self.slp, self.meter, self.rng)
            positions = np.concatenate(mean_field_trainer.sample(state.multistart.guides, 256)[0])
            if np.isposinf(self.trainer.compute_log_weights(state.guide_state, positions)).any():
                return False
        # The restarts' means have high posterior density, so their weights must be moderate.
        means = state.multistart.guides.affine_map.centre
        log_weights = self.trainer.compute_log_weights(state.guide_state, means)
        return bool(log_weights.max() < evidence.log_evidence + 4)

    def _sample_mixture(self, state: VIState, effort: float) -> VIState:
        """Draw from the mixture proposal, after refitting it if its estimate is unreliable."""
        proposal, sample, start_cost = state.proposal, state.mixture_sample, self.meter.cost
        min_effort = self.slp.densities.joint.cost(_MIN_DRAW_COUNT, False) + 300 * _MIN_DRAW_COUNT
        if (
            not proposal
            or effort > 10 * state.sample_effort
            or not sample.estimate_evidence().reliable
        ):
            proposal = proposal or self._fit_initial_proposal(state)
            max_count = MAX_STORED // 4 // self.slp.space.dimension
            count = max(_MIN_DRAW_COUNT, min(_MIN_DRAW_COUNT * effort / 10 / min_effort, max_count))
            proposal = adapt_proposal(self.slp, proposal, int(count), self.meter, self.rng)
            state = replace(self._add_sample_effort(state, start_cost), sample_effort=0.0)
            start_cost = self.meter.cost
            sample = WeightedSample()
            effort = max(2 * min_effort, 0.7 * effort)
        sample = extend_sample(
            self.slp, MixtureProposal(proposal), sample, effort, self.meter, self.rng
        )
        state = replace(state, proposal=proposal, mixture_sample=sample)
        return self._add_sample_effort(state, start_cost)

    def _fit_initial_proposal(self, state: VIState) -> StudentMixture:
        """Fit to weighted draws from the guide, from each restart, and from the prior."""
        slp = self.slp
        guide_draws = self.trainer.sample(state.guide_state, 1024)
        mean_field_trainer = create_mean_field_trainer(slp, self.meter, self.rng)
        restart_draws = mean_field_trainer.sample(state.multistart.guides, 128)
        samples = [*zip(*guide_draws, strict=True), *zip(*restart_draws, strict=True)]
        proposal = fit_to_modes(samples, self.rng)
        positions = draw_prior_positions(slp, 1024, self.rng)
        log_likelihoods = Target.of(slp, self.meter).evaluate(positions).log_likelihood
        if not log_likelihoods.max() > -np.inf:
            return proposal
        # Fitted separately: a few prior draws would inflate a component in every dimension.
        wide = fit_to_modes([(positions, log_likelihoods)], self.rng)
        return proposal.mix(wide, 1 / (len(samples) + 1))

    def _run_estimator(self, state: VIState) -> Evidence:
        assert self.request.estimator
        (positions, weights), effort = state.weighted_sample.get_positions(), state.sample_effort
        particles = Target.of(self.slp, self.meter).evaluate(positions)
        posterior = Posterior(particles, weights, np.arange(len(weights)) * 64 // len(weights))
        return self.request.estimator.estimate(self.slp, posterior, effort, self.meter, self.rng)

    def _add_sample_effort(self, state: VIState, start_cost: float) -> VIState:
        spent = self.meter.cost - start_cost
        state = replace(state, sample_effort=state.sample_effort + spent)
        return replace(state, effort=state.effort + spent)
