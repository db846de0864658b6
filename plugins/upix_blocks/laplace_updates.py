"""The default updates of continuous groups and their shared parameters, on the host.

Each group gets an independence Metropolis-Hastings proposal from its conditional Laplace fit, which
is a Gibbs step if the conditional is normal. The shared parameters then move with the whitened
groups z fixed: a non-centred update. With exact fits that samples their marginal, however the model
is parameterized and however strong the coupling.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.api import SLP, Array, Backend, Info, Particles, Target, on_accelerator
from upix_blocks.laplace import (
    CHECKED_DRAW_COUNT,
    Conditionals,
    LaplaceFit,
    Whitener,
    convert_to_index,
    set_columns,
)
from upix_blocks.partition import Groups
from upix_blocks.surrogate import Surrogate
from upix_kernels import PCN, Tuning
from upix_numerics import Preconditioner, adapt_log_step, fit_by_newton

# Above this acceptance rate of independence proposals, random-walk steps are made only rarely.
_HIGH_ACCEPTANCE = 0.85
#: An update that is less efficient than its alternative still runs with this probability.
EXPLORATION_RATE = 0.05
#: The weight of the latest step in a running average, at full learning.
AVERAGING_RATE = 0.3
# Above this acceptance rate, nearly all pCN steps on the shared parameters are independent draws.
_FIT_ACCEPTANCE, _INDEPENDENT_PCN = 0.6, PCN(short_step_fraction=0.1)
# So few draws give a poor covariance of the shared parameters, so Newton's method refines it.
_MAX_NEWTON_DRAWS = 128
# Enough entries per call to amortize its overhead, and few enough to stay in cache.
_CACHE_ENTRIES = 2**16
# A surrogate is validated at this many standard deviations along each axis.
_CHECKED_SDS = 2.5


class GroupTuning(NamedTuple):
    whitener: Whitener
    #: Each group's log random-walk step size, and the acceptance rate of its independence proposal.
    log_steps: np.ndarray
    acceptance: np.ndarray


class LaplaceState(NamedTuple):
    classes: list[GroupTuning]
    #: The `PCN` state of the non-centred update, if there is one, and its acceptance rate.
    pcn: Tuning | None = None
    acceptance: float = 0.0
    #: A surrogate for each class, or none at all, and the β at which they are valid.
    surrogates: Sequence[Surrogate] = ()
    beta: float = 1.0

    def get_fitter(self, target: Target) -> Fitter:
        is_valid = np.ndim(target.beta) == 0 and target.beta == self.beta
        return Fitter([x.whitener for x in self.classes], self.surrogates if is_valid else ())


class Fitter(NamedTuple):
    """Gives each class its Laplace fits: from its surrogate if any, else by a Newton step."""

    whiteners: Sequence[Whitener]
    surrogates: Sequence[Surrogate] = ()

    def fit(self, index: int, conditionals: Conditionals, shared: Array) -> LaplaceFit:
        if self.surrogates:
            return self.surrogates[index].predict(self.whiteners[index], shared)
        return self.whiteners[index].fit_laplace(conditionals)


class NoncentredPoint(NamedTuple):
    """Particles, the whitened coordinates z of each class's groups, and log |dx / dz|."""

    particles: Particles
    z: Sequence[Array]
    log_det: Array


class LaplaceUpdates:
    """Updates of `classes`, of which no two share a factor, and of the `shared` coordinates."""

    def __init__(self, slp: SLP, classes: Sequence[Groups], shared: np.ndarray) -> None:
        self._classes, self._shared = classes, shared
        #: Whether the shared parameters have a non-centred update.
        self.is_noncentred = bool(shared.size) and not slp.space.is_discrete[shared].any()

    def init(self, target: Target, particles: Particles) -> LaplaceState:
        classes = []
        for groups in self._classes:
            count, size = groups.columns.shape
            log_steps = np.full(count, np.log(2 / size**0.5))
            whitener = Whitener.estimate(target, groups, particles.position)
            classes.append(GroupTuning(whitener, log_steps, np.ones(count)))
        pcn = PCN().init(target.on(self._shared), particles) if self.is_noncentred else None
        return LaplaceState(classes, pcn)

    def tune(self, target: Target, state: LaplaceState, positions: np.ndarray) -> LaplaceState:
        whiteners = [Whitener.estimate(target, groups, positions) for groups in self._classes]
        classes = [c._replace(whitener=w) for c, w in zip(state.classes, whiteners, strict=True)]
        if not state.pcn:
            return LaplaceState(classes)
        target = target.at(np.ravel(target.beta)[0])
        fit = Preconditioner.fit(positions[:, self._shared])
        if len(positions) <= _MAX_NEWTON_DRAWS:
            log_density = self._build_marginal(target, whiteners, positions[-1:])
            fit = fit_by_newton(log_density, fit) or fit
        surrogates = self._fit_surrogates(target, whiteners, positions, fit)
        pcn = state.pcn._replace(preconditioner=fit)
        return LaplaceState(classes, pcn, state.acceptance, surrogates, float(target.beta))

    def update_groups(
        self,
        target: Target,
        position: Array,
        state: LaplaceState,
        backend: Backend,
        learning: float,
    ) -> tuple[NoncentredPoint, LaplaceState, Info]:
        """Make an independence step per group, and a random-walk step if acceptance is low."""
        count, noises, fitter = len(position), [], state.get_fitter(target)
        is_reliable = min(tuning.acceptance.min() for tuning in state.classes) >= _HIGH_ACCEPTANCE
        random_walk = not is_reliable or bool(backend.uniform(1)[0] < EXPLORATION_RATE)
        for tuning in state.classes:
            size, group_count = tuning.whitener.mean.shape
            noise = backend.normal(count, size, group_count)
            proposals = [(noise, backend.uniform(count, group_count))]
            if random_walk:
                scale = np.exp(0.7 * backend.normal(count, 1, 1)) * np.exp(tuning.log_steps)
                step = scale * backend.normal(count, size, group_count)
                proposals.append((step, backend.uniform(count, group_count)))
            noises.append(proposals)
        point, outcomes = _map_chunks(self._step_groups, target, fitter, position, noises)
        if learning:
            pairs = zip(state.classes, outcomes, strict=True)
            state = state._replace(classes=[_adapt(*pair, learning) for pair in pairs])
        accepted, exited = np.mean([np.mean(first, axis=2) for first, *_ in outcomes], axis=0)
        return point, state, Info(accepted, exited, np.zeros(count))

    def update_shared(
        self,
        target: Target,
        point: NoncentredPoint,
        state: LaplaceState,
        backend: Backend,
        learning: float,
    ) -> tuple[Particles, LaplaceState]:
        """Make pCN steps on the shared parameters, with z fixed."""
        (start, z, log_det), fitter = point, state.get_fitter(target)
        count, history = len(log_det), [start]

        def tag(particles: Particles, log_det: Array) -> Particles:
            """Return the shared coordinates, and a last column with their index in `history`."""
            tags = np.full(count, len(history) - 1)
            reduced = np.column_stack([particles.position[:, self._shared], tags])
            return Particles(reduced, particles.log_prior + log_det, particles.log_likelihood)

        def evaluate(reduced: Array) -> Particles:
            arrays = start.position, reduced[:, :-1], z
            particles, log_det = _map_chunks(self._move_shared, target, fitter, *arrays)
            history.append(particles)
            return tag(particles, log_det)

        block = np.arange(len(self._shared))
        tagged: Any = _TaggedTarget(target.slp, evaluate, None, block, target.beta)
        current, acceptance = tag(start, log_det), state.acceptance
        tuning: Any = state.pcn
        kernel = _INDEPENDENT_PCN if acceptance > _FIT_ACCEPTANCE else PCN()
        for _ in range(1 if acceptance > _HIGH_ACCEPTANCE else min(len(self._shared), 2)):
            current, tuning, info = kernel.step(tagged, current, tuning, backend, learning)
            acceptance += AVERAGING_RATE * learning * (float(info.accepted.mean()) - acceptance)
        chosen = [history[int(i)].take(chain) for chain, i in enumerate(current.position[:, -1])]
        particles = Particles(*map(np.array, zip(*chosen, strict=True)))
        return particles, state._replace(pcn=tuning, acceptance=acceptance)

    def _build_marginal(
        self, target: Target, whiteners: Sequence[Whitener], position: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the log density of the shared parameters, with z fixed at that of `position`."""
        zs = []
        for groups, whitener in zip(self._classes, whiteners, strict=True):
            conditionals = Conditionals(groups, position, target.beta, Target.run)
            zs.append(whitener.fit_laplace(conditionals).whiten(conditionals.values))

        def log_density(shared: np.ndarray) -> np.ndarray:
            batch, *z = (np.broadcast_to(x, (len(shared), *x.shape[1:])) for x in (position, *zs))
            arguments = target, Fitter(whiteners), batch, shared, z
            particles, log_det = _map_chunks(self._move_shared, *arguments)
            return target.log_density(particles) + log_det

        return log_density

    def _fit_surrogates(
        self,
        target: Target,
        whiteners: Sequence[Whitener],
        positions: np.ndarray,
        shared_fit: Preconditioner,
    ) -> Sequence[Surrogate]:
        """Return surrogates valid at `positions` and along the axes of `shared_fit`, or none."""
        axes = _CHECKED_SDS * shared_fit.factor
        axial = np.repeat(positions[-1:], 2 * len(axes), axis=0)
        axial[:, self._shared] = shared_fit.mean + np.concatenate([axes, -axes])
        points = np.concatenate([axial, positions[:: -(-len(positions) // CHECKED_DRAW_COUNT)]])
        surrogates = []
        for groups, whitener in zip(self._classes, whiteners, strict=True):
            fit = whitener.fit_laplace(Conditionals(groups, points, target.beta, Target.run))
            if not (surrogate := Surrogate.regress(points[:, self._shared], fit)):
                return ()
            surrogates.append(surrogate)
        return surrogates

    def _step_groups(
        self, target: Target, fitter: Fitter, position: Array, noises: Sequence[Any]
    ) -> tuple[NoncentredPoint, list[Any]]:
        """Also return, per class and proposal, which groups accepted and which left the SLP."""
        zs, outcomes, log_det = [], [], 0.0
        for index, (groups, proposals) in enumerate(zip(self._classes, noises, strict=True)):
            conditionals = Conditionals(groups, position, target.beta, target.interpret)
            fit = fitter.fit(index, conditionals, position[:, self._shared])
            values, results = conditionals.values, []
            z, log_p = fit.whiten(values), conditionals(values)
            for is_independent, (noise, threshold) in zip((True, False), proposals, strict=False):
                proposed = noise if is_independent else z + noise
                correction = (proposed**2 - z**2).sum(axis=1) / 2 if is_independent else 0.0
                log_proposed = conditionals(candidates := fit.unwhiten(proposed))
                accepted = threshold < np.exp(log_proposed - log_p + correction)
                z = np.where(accepted[:, None], proposed, z)
                values = np.where(accepted[:, None], candidates, values)
                log_p = np.where(accepted, log_proposed, log_p)
                results.append((accepted, log_proposed == -np.inf))
            position, log_det = conditionals.scatter(values), log_det + fit.log_det
            zs.append(z)
            outcomes.append(results)
        return NoncentredPoint(_evaluate(target, position), zs, log_det), outcomes

    def _move_shared(
        self, target: Target, fitter: Fitter, position: Array, shared: Array, zs: Sequence[Array]
    ) -> tuple[Particles, Array]:
        position, log_det = set_columns(position, convert_to_index(self._shared), shared), 0.0
        for index, (groups, z) in enumerate(zip(self._classes, zs, strict=True)):
            conditionals = Conditionals(groups, position, target.beta, target.interpret)
            fit = fitter.fit(index, conditionals, shared)
            position = conditionals.scatter(fit.unwhiten(z))
            log_det = log_det + fit.log_det
        return _evaluate(target, position), log_det


def _evaluate(target: Target, position: Array) -> Particles:
    return Particles(position, *target.interpret(target.slp.densities.joint, position))


def _map_chunks(move: Callable[..., Any], target: Target, fitter: Fitter, *arrays: Any) -> Any:
    """Return `move(target, fitter, *arrays)`, computed in chunks. `arrays[0]` holds positions."""
    count, dimension = arrays[0].shape
    width, betas = max(1, _CACHE_ENTRIES // dimension), target.beta * np.ones(count)
    if count <= width or on_accelerator():
        return move(target, fitter, *arrays)
    parts = [
        move(target.at(betas[chunk]), fitter, *jax.tree.map(operator.itemgetter(chunk), arrays))
        for chunk in (slice(start, start + width) for start in range(0, count, width))
    ]
    return jax.tree.map(lambda *chunks: np.concatenate(chunks), *parts)


def _adapt(tuning: GroupTuning, outcomes: Sequence[Any], learning: float) -> GroupTuning:
    independent, *local = (accepted.mean(axis=0) for accepted, _ in outcomes)
    error = local[0] - 0.35 if local else 0.0
    acceptance = tuning.acceptance + AVERAGING_RATE * learning * (independent - tuning.acceptance)
    log_steps = adapt_log_step(tuning.log_steps, error, learning, 10)
    return GroupTuning(tuning.whitener, log_steps, acceptance)


@dataclass(frozen=True)
class _TaggedTarget(Target):
    """A target whose `density` returns whole particles, so that it can tag their positions."""

    def evaluate(self, position: Array) -> Particles:
        return Particles(*self.density(position))
