"""The draws in the states that the standard methods wrote to format 1 checkpoints.

States arrive as plain records, so the class and field names here are those of UPIX 0.1.0 and never
change. Each reader also recomputes log densities that the state holds, to recognise the model.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from upix.api import SLP, Draws, Estimate, Request, create_generator, normalised
from upix_exact import Exact, drawn_back, summed_out
from upix_numerics import StudentMixture

#: Recomputed log densities, and the stored ones.
type Check = tuple[np.ndarray, np.ndarray]
type Converted = tuple[Draws | None, Check | None]

_CHECKED_ROWS = 64
JUMP_STATE = "upix_jumps.state:JumpState"


def read_state(slp: SLP, state: Any) -> Converted | None:
    """None for another plugin's state. Raises `ValueError` if the state does not fit `slp`."""
    if state is None:
        return Draws(slp.space.constrain(np.empty((1, 0))) if slp.latents else {}, np.ones(1)), None
    reader = _READERS.get(getattr(state, "class_name_", ""))
    return reader(slp, state) if reader else None


def read_estimate(state: Any, estimate: Estimate) -> Estimate:
    """`estimate`, with the effective size of the draws that `read_state` returns."""
    if getattr(state, "class_name_", "") == JUMP_STATE and _has_direct_draws(state):
        return replace(estimate, effective_size=(state.direct or estimate).effective_size)
    return estimate


def _read_exact(slp: SLP, state: Any) -> Converted:
    """Elimination stored no draws, so they are computed again."""
    request = Request(state.entropy, 0.5 / np.sqrt(max(state.count, 1)))
    solved, estimate = Exact().advance(slp, None, request)
    check = np.array(estimate.log_evidence), np.array(state.log_evidence)
    return Exact().draws(slp, solved), check


def _read_importance(slp: SLP, state: Any) -> Converted:
    values, log_weights = _join_parts(state.sample)
    rows = _select_unthinned(state.sample, log_weights)
    (actual,) = slp.densities.likelihood(*(values[site.name][rows] for site in slp.latents))
    return Draws(values, normalised(log_weights)), (actual, log_weights[rows])


def _read_sample(slp: SLP, sample: Any, proposal: Any = None) -> Converted:
    """Positions that were drawn from a mixture `proposal`, or with None from something else."""
    values, log_weights = _join_parts(sample)
    positions, rows = values["position"], _select_unthinned(sample, log_weights)
    draws = _make_draws(slp, positions, normalised(log_weights))
    if not proposal:
        return draws, None
    mixture = StudentMixture(proposal.log_shares, proposal.means, proposal.roots, proposal.freedoms)
    expected = log_weights[rows] + mixture.log_density(positions[rows])
    return draws, (_compute_joint(slp, positions[rows]), expected)


def _read_vi(slp: SLP, state: Any) -> Converted | None:
    if state.corrected.parts and not state.plain.parts:
        return _read_sample(slp, state.corrected, state.proposal)
    draws, _ = _read_sample(slp, state.plain if state.plain.parts else state.guided)
    if any(leaf.any() for leaf in state.fit.parameters) or len(state.fit.parameters) > 3:
        return draws, None
    # The default guide is the standard normal in its frame.
    values, log_weights = _join_parts(state.guided)
    rows = _select_unthinned(state.guided, log_weights)
    positions, frame = values["position"][rows], state.fit.frame
    distances, log_volume = _whiten(positions - frame.centre[0], frame.root[0].T)
    log_guide = -(distances + positions.shape[1] * np.log(2 * np.pi)) / 2 - log_volume
    return draws, (_compute_joint(slp, positions), log_weights[rows] + log_guide)


def _read_anneal(slp: SLP, state: Any) -> Converted:
    posteriors = [(batch.posterior, batch.effort) for batch in state.batches] or [
        (state.pilot, 1.0)
    ]
    positions = np.concatenate([posterior.particles.position for posterior, _ in posteriors])
    weights = np.concatenate([posterior.weights * effort for posterior, effort in posteriors])
    weights /= weights.sum()
    if state.bridged and state.sample.parts:
        values, log_weights = _join_parts(state.sample)
        missed = weights * state.bridged.shares
        covered = normalised(np.minimum(log_weights, state.bridged.log_cap))
        positions = np.concatenate([positions, values["position"]])
        weights = np.concatenate([missed, covered * max(0.0, 1 - missed.sum())])
    draws = _make_draws(slp, positions[weights > 0], weights[weights > 0])
    return draws, _check_particles(slp, state.pilot.particles)


def _read_smc(slp: SLP, state: Any) -> Converted:
    positions, parts = [], []
    for population in state.populations:
        count = len(population.particles.position) // len(population.log_evidences)
        parts.append(population.effort * normalised(population.log_evidences.repeat(count)))
        positions.append(population.particles.position)
    weights = np.concatenate(parts)
    draws = _make_draws(slp, np.concatenate(positions)[weights > 0], weights[weights > 0])
    return draws, _check_particles(slp, state.populations[-1].particles)


def _read_mcmc(slp: SLP, state: Any) -> Converted:
    chains, length, dimension = (trace := state.history.trace.position).shape
    draws = _make_draws(
        slp, trace.reshape(-1, dimension), np.ones(chains * length), state.history.steps and chains
    )
    return draws, _check_particles(slp, state.particles)


def has_ordered_chains(state: Any) -> bool:
    """Chains that ran on all sites kept their components' order, so their draws are not valid."""
    return bool(state.components and not state.sums_out)


def _has_direct_draws(state: Any) -> bool:
    """Whether the draws of a `JUMP_STATE` come from its direct method, and not its chains."""
    direct, population = state.direct, state.population
    if not population or not direct or direct.log_upper_bound is not None:
        return not population
    return has_ordered_chains(state) or population.size <= direct.effective_size


def _read_jumps(slp: SLP, state: Any) -> Converted | None:
    if _has_direct_draws(state):
        return read_state(slp, state.direct_state)
    population = state.population
    trace = population.trace.values() or [population.particles]
    positions = np.concatenate([particles.position for particles in trace])
    reduced, rng = _get_reduced(slp, positions), create_generator(slp.digest)
    # The chains kept a vector sorted where the density ignores its order.
    for columns in reduced.space.slices.values():
        shuffled = positions.copy()
        shuffled[:, columns] = rng.permuted(positions[:, columns], axis=1)
        before, after = (_compute_joint(slp, x[:_CHECKED_ROWS]) for x in (positions, shuffled))
        positions = shuffled if np.allclose(before, after, rtol=1e-9) else positions
    draws = _make_draws(slp, positions, np.ones(len(positions)))
    actual, expected = _check_particles(slp, population.particles)
    # Sorting scaled the stored densities by a constant.
    return draws, (actual - actual[0], expected - expected[0])


def _get_reduced(slp: SLP, positions: np.ndarray) -> SLP:
    """`slp`, or its form with discrete sites summed out, whichever the positions belong to."""
    reduced = slp if slp.space.dimension == positions.shape[1] else summed_out(slp)
    if reduced.space.dimension != positions.shape[1]:
        raise ValueError("the stored positions have another dimension")
    return reduced


def _make_draws(slp: SLP, positions: np.ndarray, weights: np.ndarray, chains: int = 0) -> Draws:
    reduced = _get_reduced(slp, positions)
    draws = Draws(reduced.space.constrain(positions), weights / weights.sum(), chains or None)
    return draws if reduced is slp else drawn_back(slp, draws)


def _compute_joint(slp: SLP, positions: np.ndarray) -> np.ndarray:
    return np.add(*_get_reduced(slp, positions).densities.joint(positions))


def _check_particles(slp: SLP, particles: Any) -> Check:
    expected = particles.log_prior + particles.log_likelihood
    rows = _select_evenly(np.isfinite(expected))
    return _compute_joint(slp, particles.position[rows]), expected[rows]


def _join_parts(sample: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    values, log_weights = zip(*sample.parts, strict=True)
    joined = {name: np.concatenate([part[name] for part in values]) for name in values[0]}
    return joined, np.concatenate(log_weights)


def _select_unthinned(sample: Any, log_weights: np.ndarray) -> np.ndarray:
    """Rows whose weights are as they were drawn."""
    return _select_evenly(log_weights > sample.log_thinned)


def _select_evenly(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask)[:: 1 + mask.sum() // _CHECKED_ROWS]


def _whiten(offsets: np.ndarray, root: np.ndarray) -> tuple[np.ndarray, float]:
    """|z|² for offsets = z @ root, and log det root. A vector stands for a diagonal matrix."""
    white = offsets / root if root.ndim == 1 else np.linalg.solve(root.T, offsets.T).T
    return (white**2).sum(axis=1), np.log(root if root.ndim == 1 else root.diagonal()).sum()


_READERS = {
    "upix.sampling.draws:Draws": lambda slp, state: (Draws(**vars(state)), None),
    "upix_exact.exact:ExactState": _read_exact,
    JUMP_STATE: _read_jumps,
    "upix_mcmc.method:MCMCState": _read_mcmc,
    "upix_methods.anneal:AnnealState": _read_anneal,
    "upix_methods.auto:AutoState": lambda slp, state: read_state(slp, state.inner),
    "upix_methods.hierarchical:HierarchyState": lambda slp, state: _read_sample(slp, state.sample),
    "upix_methods.importance:ImportanceState": _read_importance,
    "upix_methods.unimodal:UnimodalState": lambda slp, x: _read_sample(slp, x.sample, x.proposal),
    "upix_smc.method:SMCState": _read_smc,
    "upix_vi.method:VIState": _read_vi,
}
