"""Metropolis-within-Gibbs with blocks derived from the factor graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from upix.api import (
    SLP,
    Backend,
    Capabilities,
    Info,
    Kernel,
    Particles,
    Target,
    get_plugin_registry,
)
from upix_blocks.factors import Factors
from upix_blocks.groupwise import GroupwiseUpdate
from upix_blocks.laplace_updates import AVERAGING_RATE, EXPLORATION_RATE, LaplaceUpdates
from upix_blocks.local import Local, conditional
from upix_blocks.partition import partition
from upix_kernels import AutoKernel, Gibbs

# A density cheaper than this, in meter units per particle, is not split into conditionals.
_MIN_LOCAL_COST = 100.0


class _SweepState(NamedTuple):
    groupwise: list[Any]
    laplace: Any
    centred: Any
    #: The expected squared jump distance of the centred and of the non-centred shared update.
    esjd: np.ndarray


class _Updates(NamedTuple):
    groupwise: list[GroupwiseUpdate]
    laplace: LaplaceUpdates | None
    #: The target on the shared parameters.
    shared: Target


class _JointState(NamedTuple):
    """The state if there are no groups, or the target is not the SLP's own density."""

    inner: Any


@dataclass(frozen=True)
class Blockwise:
    """Updates all conditionally independent groups in parallel, then their shared parameters.

    Each group has its own accept step, and a location and scale that depend on the shared
    parameters. `kernel` must be `groupwise`, as `RW`, `AGESS` and `Gibbs` are. By default, discrete
    groups get Gibbs steps, continuous ones independence proposals from a conditional Laplace fit,
    and the shared parameters both centred and non-centred updates.
    """

    kernel: Any = None
    prefers_host: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.kernel is not None:
            object.__setattr__(self, "kernel", get_plugin_registry().resolve("kernel", self.kernel))
            if not Capabilities.of(self.kernel).groupwise:
                raise TypeError(
                    f"{self.kernel} cannot move many groups at once. Use RW, AGESS or Gibbs, with "
                    "no proposal of your own, and put Tempering around Blockwise."
                )

    def init(self, target: Target, particles: Particles) -> _SweepState | _JointState:
        if not (updates := self._plan_updates(target)):
            return _JointState(self._base_kernel.init(target, particles))
        groupwise, laplace, shared = updates
        states = [update.tune(target, None, particles.position) for update in groupwise]
        laplace_state = laplace and laplace.init(target, particles)
        centred = Local(self._base_kernel).init(shared, particles) if shared.block.size else None
        return _SweepState(states, laplace_state, centred, np.zeros(2))

    def tune(self, target: Target, state: Any, positions: np.ndarray) -> _SweepState | _JointState:
        updates = self._plan_updates(target)
        if bool(updates) != isinstance(state, _SweepState):
            return self.init(target, target.evaluate(positions))
        if not updates:
            return _JointState(self._base_kernel.tune(target, state.inner, positions))
        groupwise, laplace, shared = updates
        pairs, local = zip(groupwise, state.groupwise, strict=True), Local(self._base_kernel)
        states = [update.tune(target, inner, positions) for update, inner in pairs]
        laplace_state = laplace and laplace.tune(target, state.laplace, positions)
        centred = local.tune(shared, state.centred, positions) if shared.block.size else None
        return _SweepState(states, laplace_state, centred, state.esjd)

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, _SweepState | _JointState, Info]:
        if not (updates := self._plan_updates(target)):
            kernel = self._base_kernel
            particles, inner, info = kernel.step(target, particles, state.inner, backend, learning)
            return particles, _JointState(inner), info
        groupwise, laplace, shared = updates
        position, states, infos = particles.position, [], []
        for update, inner in zip(groupwise, state.groupwise, strict=True):
            position, inner, info = update.move(target, position, inner, backend, learning)
            states.append(inner)
            infos.append(info)
        state, centred = state._replace(groupwise=states), bool(shared.block.size)
        if laplace:
            inner = state.laplace
            point, inner, info = laplace.update_groups(target, position, inner, backend, learning)
            particles, state = point.particles, state._replace(laplace=inner)
            infos.append(info)
        else:
            particles = target.evaluate(position)

        if laplace and laplace.is_noncentred:
            # An update always runs if its ESJD is competitive, and otherwise only rarely.
            is_efficient = state.esjd * (2, 1) >= state.esjd[::-1]
            explores = backend.uniform(2) < EXPLORATION_RATE + 0.3 * learning
            centred, noncentred = is_efficient | explores
            if noncentred:
                particles, inner = laplace.update_shared(target, point, inner, backend, learning)
                jump = shared.read(particles.position) - shared.read(position)
                state = _update_esjd(state._replace(laplace=inner), 1, jump, learning)
        if centred:
            before = shared.read(particles.position)
            local = Local(self._base_kernel)
            particles, inner, _ = local.step(shared, particles, state.centred, backend, learning)
            state = state._replace(centred=inner)
            if laplace and laplace.is_noncentred:
                state = _update_esjd(state, 0, shared.read(particles.position) - before, learning)
        return particles, state, Info(*(sum(s) / len(infos) for s in zip(*infos, strict=True)))

    @property
    def _base_kernel(self) -> Kernel:
        is_general = self.kernel and not Capabilities.of(self.kernel).continuous_only
        return self.kernel if is_general else AutoKernel(self.kernel)

    def _plan_updates(self, target: Target) -> _Updates | None:
        slp, block = target.slp, target.block
        if not target.is_posterior or not (parts := partition(slp, block, not self.kernel)).classes:
            return None
        discrete = Gibbs() if isinstance(self._base_kernel, AutoKernel) else self.kernel
        groupwise = [
            GroupwiseUpdate(discrete if groups.is_discrete else self.kernel, groups)
            for groups in parts.classes
            if self.kernel or groups.is_discrete
        ]
        continuous = [groups for groups in parts.classes if not (self.kernel or groups.is_discrete)]
        if not continuous:
            return _Updates(groupwise, None, target.on(parts.shared))
        memoize = Factors.of(slp).memoize
        laplace = memoize("laplace", block, lambda _: LaplaceUpdates(slp, continuous, parts.shared))
        return _Updates(groupwise, laplace, target.on(parts.shared))


def _update_esjd(state: _SweepState, index: int, jump: np.ndarray, learning: float) -> _SweepState:
    squared = np.minimum((jump / state.laplace.pcn.preconditioner.sd) ** 2, 9.0)
    esjd = state.esjd.copy()
    esjd[index] += AVERAGING_RATE * learning * (squared.mean() - esjd[index])
    return state._replace(esjd=esjd)


def structured(kernel: Any, slp: SLP, block: np.ndarray | None = None) -> Any:
    """Return `kernel` wrapped to exploit the factor graph of `block`, by default all coordinates.

    If `kernel` is None, return the default `Blockwise` if there are groups, else None.
    """
    block = np.arange(slp.space.dimension) if block is None else block
    if Capabilities.of(kernel).wraps_kernel:
        return replace(kernel, kernel=structured(kernel.kernel, slp, block))
    if isinstance(kernel, Blockwise | Local):
        return kernel
    inner = kernel.continuous if isinstance(kernel, AutoKernel) else kernel
    can_group = inner is None or Capabilities.of(inner).groupwise
    if can_group and partition(slp, block, default_only=inner is None).classes:
        return Blockwise(inner)
    if kernel is None or len(block) == slp.space.dimension:
        return kernel
    # A local step costs one extra evaluation, at the initial position.
    cost = _get_unit_cost(slp.densities.joint)
    is_cheaper = cost > _MIN_LOCAL_COST and 2 * _get_unit_cost(conditional(slp, block)) < cost
    return Local(kernel) if is_cheaper else kernel


def _get_unit_cost(program: Any) -> float:
    return program.cost(1, compiled=True) - program.cost(0, compiled=True)
