"""Method "vmp": variational message passing."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist

from upix import Result, SLPResult
from upix.api import SLP, Draws, Estimate, Meter, Request, draw_prior, validate_slp
from upix_estimators import IMPOSSIBLE
from upix_numerics import validate_counts
from upix_vmp.approximation import Approximation
from upix_vmp.cavi import CAVI, MeanField
from upix_vmp.expansion import expand_log_joint
from upix_vmp.forms import LOG_ZERO
from upix_vmp.layout import Layout

_RELATIVE_TOLERANCE = 1e-11
# One sweep, then three cycles of two sweeps and an extrapolation.
_SWEEPS_PER_STEP = 10


@dataclass(frozen=True)
class VMP:
    """Variational message passing (Winn and Bishop 2005): a mean-field fit to a conjugate SLP.

    Its log evidence is the ELBO. Discrete latents cause local optima, so the best of `starts` runs
    is kept. Each run takes at most `max_sweeps` coordinate ascent sweeps.
    """

    starts: int = 8
    max_sweeps: int = 2000

    def __post_init__(self) -> None:
        validate_counts(vars(self), starts=1, max_sweeps=1)

    def advance(self, slp: SLP, state: Any, request: Request) -> tuple[Any, Estimate]:
        meter, rng = request.meter(), request.rng()
        layout = Layout(slp.latents)
        validate_slp(slp, draw_prior(slp.latents, 16, rng))
        polynomial = expand_log_joint(slp, layout)
        if polynomial.coefficients[~polynomial.columns.any(axis=1)].sum() < LOG_ZERO / 1e10:
            return None, IMPOSSIBLE
        cavi = CAVI(polynomial, layout)
        runs = [
            self._maximize_elbo(cavi, _initialize(cavi, layout, index, rng), meter)
            for index in range(self.starts if layout.z.size else 1)
        ]
        fit, converged = max(runs, key=lambda run: np.nan_to_num(run[0].elbo, nan=-np.inf))
        if not fit.elbo > LOG_ZERO / 1e10:
            raise ValueError(
                'Method "vmp" found no mean-field approximation with a finite ELBO for the '
                f"discrete latents of {slp}. Use another method."
            )
        approximation = Approximation(layout, fit)
        diagnostics = {"method": "vmp", "elbo": fit.elbo, "sweeps": fit.sweeps}
        diagnostics["marginals"] = approximation.get_marginals()
        doubts = ["log_evidence is the ELBO, a lower bound on log Z"] * bool(slp.latents)
        if not converged:
            doubts.append(f"the ELBO had not converged after {fit.sweeps} sweeps; raise max_sweeps")
        draws = approximation.sample(math.ceil(1 / request.tolerance**2), rng)
        return draws, Estimate(fit.elbo, 0.0, math.inf, meter.cost, None, diagnostics, (*doubts,))

    def draws(self, slp: SLP, state: Draws) -> Draws:
        return state

    def _maximize_elbo(self, cavi: CAVI, fit: MeanField, meter: Meter) -> tuple[MeanField, bool]:
        def run_sweeps(state: tuple[MeanField, bool]) -> tuple[MeanField, bool]:
            fit, iterates = copy.deepcopy(state[0]), list[np.ndarray]()
            for _ in range(min(_SWEEPS_PER_STEP, self.max_sweeps - fit.sweeps)):
                meter.charge(cavi.sweep_cost)
                if len(iterates) == 3:
                    fit, iterates = cavi.extrapolate(fit, iterates), []
                else:
                    previous = fit.elbo
                    cavi.sweep(fit)
                    if fit.elbo - previous <= _RELATIVE_TOLERANCE * (1 + abs(fit.elbo)):
                        return fit, True
                iterates.append(fit.moments.copy())
            return fit, False

        return meter.run_while(
            lambda state: not state[1] and state[0].sweeps < self.max_sweeps,
            run_sweeps,
            (fit, False),
        )


def _initialize(cavi: CAVI, layout: Layout, index: int, rng: np.random.Generator) -> MeanField:
    """Initialize labels at random for even `index`, and given a prior draw for odd `index`."""
    x = np.zeros(layout.x.size)
    if not index % 2:
        return cavi.initialize(x, rng)
    for name, value in draw_prior(layout.latents, 1, rng).items():
        if layout.families[name] == "Normal":
            x[layout.elements[name]] = value[0]
    fit = cavi.initialize(x, rng)
    cavi.update_labels(fit)
    return fit


def marginal(result: Result | SLPResult, name: str) -> dist.Distribution:
    """Return the fitted marginal of latent `name` in an SLP, or in a result's highest-weight SLP.

    A discrete latent's marginal is categorical over its values, counted from the lowest.
    """
    slp = result.slps[0] if isinstance(result, Result) else result
    marginals = slp.diagnostics.get("marginals", {})
    if name not in marginals:
        raise KeyError(f'{name!r} is not a latent that method "vmp" fitted in SLP {slp.label!r}.')
    parameters = dict(marginals[name])
    return getattr(dist, parameters.pop("family"))(**parameters)
