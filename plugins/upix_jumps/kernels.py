"""The kernels that move chains within their SLPs, between jumps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from upix.api import (
    SLP,
    Capabilities,
    HostBackend,
    Kernel,
    Meter,
    Particles,
    Path,
    Request,
    Target,
    draw_prior,
)
from upix_mcmc import complete_kernel

# A step of the default kernel costs far less than a jump.
_DEFAULT_STEP_COUNT = 4
# A larger batch is padded to a multiple of this size, since a kernel may compile for each size.
_BATCH_MULTIPLE = 16
# The least number of draws to which a kernel is fitted.
_MIN_TUNING_DRAW_COUNT = 64


def get_kernel(request: Request, slp: SLP) -> Kernel | None:
    """Return the user's kernel for `slp`, if there is one."""
    return request.choose_kernel(slp) if request.choose_kernel else request.kernel


class SLPKernels:
    """Applies `choose_kernel(slp)`, or else the default kernel. It updates `states` in place."""

    def __init__(
        self,
        choose_kernel: Callable[[SLP], Kernel | None],
        states: dict[Path, Any],
        meter: Meter,
        rng: np.random.Generator,
    ) -> None:
        self._choose_kernel, self._states = choose_kernel, states
        self._meter, self._rng = meter, rng
        self._kernels: dict[SLP, tuple[Kernel, int]] = {}

    def apply(self, slp: SLP, particles: Particles, learning: float) -> tuple[Particles, float]:
        """Return `particles` after the kernel of `slp`, and the sum of their acceptance rates."""
        (kernel, step_count), target = self._get_kernel(slp), Target.of(slp, self._meter)
        state, size, acceptance_sum = self._states[slp.path], len(particles.position), 0.0
        if size > _BATCH_MULTIPLE:
            particles = particles.take(np.arange(size + -size % _BATCH_MULTIPLE) % size)
        backend = HostBackend(self._rng)
        for _ in range(step_count):
            particles, state, info = kernel.step(target, particles, state, backend, learning)
            acceptance_sum += float(info.accepted[:size].sum()) / step_count
        self._states[slp.path] = state
        return particles.take(np.s_[:size]), acceptance_sum

    def tune(self, slp: SLP, positions: np.ndarray) -> None:
        """Fit the kernel of `slp` to `positions`, if they are enough."""
        if positions.size and len(positions) >= _MIN_TUNING_DRAW_COUNT:
            kernel, target = self._get_kernel(slp)[0], Target.of(slp, self._meter)
            self._states[slp.path] = kernel.tune(target, self._states[slp.path], positions)

    def _get_kernel(self, slp: SLP) -> tuple[Kernel, int]:
        """Return the kernel of `slp`, now initialized, and its number of steps in a sweep."""
        if slp not in self._kernels:
            kernel = self._choose_kernel(slp)
            # Replicas in a kernel's state could not follow the chains between SLPs.
            kernel = Capabilities.of(kernel).without_replicas or kernel
            step_count = 1 if kernel else _DEFAULT_STEP_COUNT
            self._kernels[slp] = complete_kernel(kernel, slp, False), step_count
        if slp.path not in self._states:
            # Fitted to the prior, since a fit to the chains that it moves would bias them.
            values = draw_prior(slp.latents, _MIN_TUNING_DRAW_COUNT, self._rng)
            target = Target.of(slp, self._meter)
            particles = target.evaluate(slp.space.unconstrain(values))
            self._states[slp.path] = self._kernels[slp][0].init(target, particles)
        return self._kernels[slp]
