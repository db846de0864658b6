"""The default kernel: Gibbs steps for discrete coordinates, an adaptive mixture for the rest."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from upix.api import (
    SLP,
    Array,
    Backend,
    Capabilities,
    Info,
    Kernel,
    Particles,
    Target,
    on_accelerator,
)
from upix.graph import Node, ancestors
from upix_kernels.exchange import Exchange, find_simplices
from upix_kernels.gibbs import Gibbs
from upix_kernels.hmc import HMC, diagnose_gradient
from upix_kernels.pcn import PCN
from upix_kernels.rw import RW
from upix_kernels.spike_and_slab import SpikeAndSlab, get_block_pairs
from upix_kernels.tuning import Tuning
from upix_numerics import Preconditioner

_MOVES: tuple[Any, ...] = (PCN(), RW(single=True), Exchange(), HMC())
_HMC = len(_MOVES) - 1


class _MixtureState(NamedTuple):
    """`log_steps` and `esjd` have an entry for each of `_MOVES`, and `logits` for each in use."""

    preconditioner: Preconditioner
    #: None for a move that is not in use.
    log_steps: tuple[Any, ...]
    #: The expected squared jump distance (ESJD) per density evaluation; NaN until it is tried.
    esjd: Array
    logits: Array
    has_considered_hmc: Any


class _BlockStates(NamedTuple):
    spike_and_slab: Any
    discrete: Any
    continuous: Any


@dataclass(frozen=True)
class AutoKernel:
    """Gibbs steps for the discrete coordinates, and `continuous` for the others.

    An indicator that switches a coefficient off is moved together with it. By default `continuous`
    is a random choice of `PCN`, `RW`, `Exchange` and `HMC`, compiled only on accelerators.
    """

    continuous: Kernel | None = None

    @property
    def prefers_host(self) -> bool:
        if self.continuous is None:
            return not on_accelerator()
        return Capabilities.of(self.continuous).prefers_host

    def _split_block(self, target: Target) -> list[tuple[Any, Target]]:
        is_discrete, pairs = target.slp.space.is_discrete[target.block], get_block_pairs(target)
        discrete, continuous = target.block[is_discrete], target.block[~is_discrete]
        if not is_discrete.any():
            return [(None, target)] * 2 + [(self.continuous or _MixtureKernel(), target)]
        discrete = np.setdiff1d(discrete, pairs) if pairs.size else discrete
        if pairs.size and not self.continuous:
            # The coefficient's scale depends on its indicator, so joint moves exclude it.
            continuous = np.setdiff1d(continuous, pairs)
        kernels = SpikeAndSlab(), Gibbs(), self.continuous or _MixtureKernel()
        blocks = zip(kernels, (np.sort(pairs, axis=None), discrete, continuous), strict=True)
        return [(kernel if block.size else None, target.on(block)) for kernel, block in blocks]

    def init(self, target: Target, particles: Particles) -> _BlockStates:
        blocks = self._split_block(target)
        return _BlockStates(
            *(kernel and kernel.init(block_target, particles) for kernel, block_target in blocks)
        )

    def tune(self, target: Target, state: _BlockStates, positions: np.ndarray) -> _BlockStates:
        blocks = zip(self._split_block(target), state, strict=True)
        return _BlockStates(
            *(k and k.tune(block_target, old, positions) for (k, block_target), old in blocks)
        )

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, _BlockStates, Info]:
        states = list(state)
        for index, (kernel, block_target) in enumerate(self._split_block(target)):
            if kernel:
                particles, states[index], info = kernel.step(
                    block_target, particles, states[index], backend, learning
                )
        return particles, _BlockStates(*states), info


class _MixtureKernel:
    """Each step is one move for all rows, chosen with probabilities that follow its ESJD.

    See Pasarica and Gelman (2010) for the criterion.
    """

    def init(self, target: Target, particles: Particles) -> _MixtureState:
        is_used = (True, True, bool(find_simplices(target)), False)
        log_steps = tuple(
            np.log(apply_move.get_initial_step(len(target.block))) if is_used[index] else None
            for index, apply_move in enumerate(_MOVES)
        )
        preconditioner = _MOVES[0].init(target, particles).preconditioner
        esjd = np.full(len(_MOVES), np.nan)
        return _MixtureState(
            preconditioner, log_steps, esjd, _compute_logits(log_steps, esjd, np), False
        )

    def tune(self, target: Target, state: _MixtureState, positions: np.ndarray) -> _MixtureState:
        state = state._replace(preconditioner=Preconditioner.fit(target.read(positions)))
        # A gradient needs a trace and often a compilation, so HMC is tried only at low ESJD.
        if state.has_considered_hmc or not np.fmax.reduce(state.esjd) <= 0.06:
            return state
        is_usable = len(target.block) >= 6 and target.density_gradient and is_smooth(target.slp)
        if is_usable and not diagnose_gradient(target, positions[:256]):
            log_step = np.log(_MOVES[_HMC].get_initial_step(len(target.block)))
            log_steps = (*state.log_steps[:_HMC], log_step)
            state = state._replace(
                log_steps=log_steps, logits=_compute_logits(log_steps, state.esjd, np)
            )
        return state._replace(has_considered_hmc=True)

    def step(
        self, target: Target, particles: Particles, state: Any, backend: Backend, learning: Any
    ) -> tuple[Particles, _MixtureState, Info]:
        def apply_move(index: int, backend: Backend) -> tuple[Particles, _MixtureState, Info]:
            tuning = Tuning(state.preconditioner, state.log_steps[index])
            moved, tuning, info = _MOVES[index].step(target, particles, tuning, backend, learning)

            def adapt_state(backend: Backend) -> _MixtureState:
                xp, old = backend.xp, state.esjd[index]
                jumps = target.read(moved.position - particles.position) / state.preconditioner.sd
                new = (
                    xp.minimum(jumps**2, 9.0).mean()
                    / _count_evaluations(state.log_steps, xp)[index]
                )
                new = xp.where(xp.isnan(old), new, (old + new) / 2)
                esjd = backend.set_item(state.esjd.copy(), index, new)
                log_steps = (
                    *state.log_steps[:index],
                    tuning.log_step,
                    *state.log_steps[index + 1 :],
                )
                return state._replace(
                    log_steps=log_steps, esjd=esjd, logits=_compute_logits(log_steps, esjd, xp)
                )

            return moved, backend.cond(learning > 0, adapt_state, lambda _: state), info

        used = _list_used_moves(state.log_steps)
        branches = [functools.partial(apply_move, index) for index in used]
        return backend.switch(backend.categorical(state.logits), branches)


def _list_used_moves(log_steps: tuple[Any, ...]) -> list[int]:
    """Return the indices in `_MOVES` of the moves in use."""
    return [index for index, log_step in enumerate(log_steps) if log_step is not None]


def _count_evaluations(log_steps: tuple[Any, ...], xp: Any) -> Array:
    """Return the cost of each move, in evaluations of the density."""
    if log_steps[_HMC] is None:
        return np.ones(len(_MOVES))
    return xp.array([1.0] * _HMC + [2 * xp.minimum(1.5 * xp.exp(-log_steps[_HMC]), 32) + 2])


def _compute_logits(log_steps: tuple[Any, ...], esjd: Array, xp: Any) -> Array:
    """Return the logit of each move in use: untried moves first, and then by ESJD.

    Every move keeps a positive probability, since the ESJD is an incomplete measure of mixing. The
    move with the highest ESJD is the most probable at any cost, so that step counts are comparable.
    """
    used = np.array(_list_used_moves(log_steps))
    esjd, costs = esjd[used], _count_evaluations(log_steps, xp)[used]
    is_untried, relative = xp.isnan(esjd), (esjd + 1e-300) / (esjd.max() + 1e-300)
    weights = xp.where(relative >= 1, 1.1, (0.1 + relative) / costs)
    return xp.log(xp.where(is_untried.any(), is_untried + 1e-300, weights))


def is_smooth(slp: SLP) -> bool:
    """Return False if an integer, such as an index, is computed from a continuous latent."""
    continuous = {site.value for site in slp.latents if not site.is_discrete}
    integers: set[Node] = set()
    for node in ancestors([site.log_prob for site in slp.sites]):
        if any(source in continuous for source in node.inputs):
            kind = "" if isinstance(node.aval, tuple) else node.dtype.kind
            # A boolean cast to an integer and only compared is no index, as in NumPyro's logistic.
            is_flag = node.kind == "convert_element_type" and node.inputs[0].dtype == bool
            if kind in ("i", "u") and is_flag:
                integers.add(node)
            elif kind in ("i", "u") or (kind != "b" and not integers.isdisjoint(node.inputs)):
                return False
            continuous.add(node)
    return True
