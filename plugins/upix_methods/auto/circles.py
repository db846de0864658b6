"""Choosing where to cut the circle of each angle, so that the cut does not split its posterior.

An element of `Space.circles` counts as an angle if the density is about equal on both sides of its
cut. Any cut leaves the posterior exact, so a wrong choice only costs time.
"""

from __future__ import annotations

import math

import numpy as np

from upix.analysis import Cuts
from upix.api import SLP, Draws, Meter, Target, Values, draw_prior, resample_systematic
from upix_exact import summed_out
from upix_importance import find_loop_inputs
from upix_numerics import split_rows
from upix_tempering import SMCSampler, TemperingConfig

# The draws that place a cut, the cuts tried on each circle, and the points that test periodicity.
_DRAW_COUNT, _CANDIDATE_COUNT, _PROBE_COUNT = 256, 32, 5
# A coordinate at which a value is within 1e-8 of the cut.
_CUT_COORDINATE = 20.0
# A few percent of an annealed pilot. It only has to show on which side of a circle the mass lies.
_ROUGH_RUN = TemperingConfig(4, 16, target_ess=0.2, max_steps=8, max_stages=40)


def guess_cuts(slp: SLP, meter: Meter, rng: np.random.Generator) -> Cuts:
    """Return a cut for each angle, from a rough SMC run."""
    if not slp.space.circles or slp.densities.likelihood.external_call_count:
        return ()
    slp = summed_out(slp)
    is_candidate = np.zeros(slp.space.dimension, bool)
    for name in slp.space.circles:
        is_candidate[slp.space.slices[name]] = True
    is_angle = _find_angles(slp, is_candidate, draw_prior(slp.latents, _PROBE_COUNT, rng), meter)
    # An unbounded loop may not end at the values that the chains try.
    if not is_angle.any() or find_loop_inputs(slp):
        return ()
    run = SMCSampler(slp, None, _ROUGH_RUN, meter, rng).run_adaptively()
    if run.log_evidence == -math.inf:
        return ()
    values = slp.space.constrain(run.population.particles.position)
    return _shift_cuts(slp, is_angle * _choose_shifts(slp, values, keeps_clear_cuts=False))


def revise_cuts(slp: SLP, draws: Draws, meter: Meter, rng: np.random.Generator) -> Cuts:
    """Return `slp.cuts`, with those moved that posterior `draws` reach."""
    slp, rows = (
        summed_out(slp),
        rng.permutation(resample_systematic(draws.weights, _DRAW_COUNT, rng)),
    )
    values = {site.name: draws.values[site.name][rows] for site in slp.latents}
    if not (shifts := _choose_shifts(slp, values, keeps_clear_cuts=True)).any():
        return slp.cuts
    probes = {name: array[:_PROBE_COUNT] for name, array in values.items()}
    return _shift_cuts(slp, shifts * _find_angles(slp, shifts > 0, probes, meter))


def _find_angles(slp: SLP, is_candidate: np.ndarray, probes: Values, meter: Meter) -> np.ndarray:
    """Flag each candidate across whose cut the log density at most `probes` changes by under 1."""
    space, target, candidates = slp.space, Target.of(slp, meter), np.flatnonzero(is_candidate)
    positions, is_angle = space.unconstrain(probes), is_candidate.copy()
    for chunk in split_rows(len(candidates), 2 * positions.size):
        is_moved = candidates[chunk, None, None] == np.arange(space.dimension)
        ends = [np.where(is_moved, x, positions) for x in (-_CUT_COORDINATE, _CUT_COORDINATE)]
        particles = target.evaluate(np.reshape(ends, (-1, space.dimension)))
        below, above = target.log_density(particles).reshape(2, -1, len(positions))
        is_angle[candidates[chunk]] = np.mean(np.abs(above - below) < 1, axis=1) > 0.5
    return is_angle


def _shift_cuts(slp: SLP, shifts: np.ndarray) -> Cuts:
    cuts = dict(slp.cuts)
    for name in slp.space.circles:
        if (own := shifts[slp.space.slices[name]]).any():
            cuts[name] = tuple(((own + cuts.get(name, 0.0)) % 1).tolist())
    return tuple(cuts.items())


def _choose_shifts(slp: SLP, values: Values, keeps_clear_cuts: bool) -> np.ndarray:
    """Return for each coordinate the fraction of a turn by which to move its cut."""
    shifts, cuts = np.zeros(slp.space.dimension), dict(slp.cuts)
    for name, (low, high) in slp.space.circles.items():
        turns = ((values[name] - low) / (high - low)).reshape(-1, low.size) - cuts.get(name, 0.0)
        shifts[slp.space.slices[name]] = [_choose_shift(x, keeps_clear_cuts) for x in turns.T]
    return shifts


def _choose_shift(turns: np.ndarray, keeps_clear_cut: bool) -> float:
    """Return the point opposite the Fréchet mean of the draws `turns`, on a circle of length 1.

    A cut there minimizes their variance. With `keeps_clear_cut`, return zero if the draws are clear
    of the cut at zero.
    """
    candidates = np.arange(_CANDIDATE_COUNT) / _CANDIDATE_COUNT
    unrolled = (turns - candidates[:, None]) % 1
    variances = unrolled.var(axis=1)
    best = variances.argmin()
    mean, sd = (unrolled[best].mean() + candidates[best]) % 1, math.sqrt(variances[best])
    # A cut through one of two opposite modes doubles the variance, and noise changes it far less.
    is_split = variances[0] > 1.5 * variances[best]
    # The draws may lack a tail that lies beyond the cut.
    is_near = min(mean, 1 - mean) < 4 * sd < 0.25
    return mean + 0.5 if is_split or is_near or not keeps_clear_cut else 0.0
