"""Metropolis-Hastings with a proposal that is a UPIX program over the sites' own values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix import Model, ModelError, dist, sample
from upix.analysis import Fork, draw_site
from upix.api import SLP, Array, Backend, Info, Particles, Registry, Site, Target, run_cache
from upix.graph import (
    Node,
    Program,
    Symbol,
    ancestors,
    apply,
    constant,
    rolled_sum,
    substitute,
    variable,
)
from upix_kernels.metropolis import metropolis
from upix_kernels.sites import get_block_names


@dataclass(frozen=True)
class MH:
    """Accepts x' ~ q(· | x) with probability min(1, π(x') q(x | x') / π(x) q(x' | x)).

    `proposal(values)` gets one chain's latents and pinned sites by name, and calls `sample` once
    for each site of the block, under that site's name. Anything else that it samples is an
    auxiliary variable, which the reverse move shares.

        def drift(values):
            size = sample("size", dist.Exponential(1.0))
            sample("x", dist.Normal(values["x"], size))
    """

    proposal: Callable[[Mapping[str, Any]], Any]

    def init(self, target: Target, particles: Particles) -> None:
        stage_proposal(_call_proposal, self.proposal, target.slp, get_block_names(target))

    def tune(self, target: Target, state: None, positions: np.ndarray) -> None:
        return None

    def step(
        self, target: Target, particles: Particles, state: None, backend: Backend, learning: Any
    ) -> tuple[Particles, None, Info]:
        proposal = stage_proposal(
            _call_proposal, self.proposal, target.slp, get_block_names(target)
        )
        particles, info = proposal.move(target, particles, backend)
        return particles, None, info


def _call_proposal(function: Callable[..., Any], names: tuple[str, ...], values: Any) -> None:
    function(values)


def propose_site(name: str, distribution: Any, current: Any) -> None:
    """Sample site `name` from `distribution`, broadcast to the shape of `current`."""
    if isinstance(distribution, dist.Distribution) and len(distribution.shape()) < current.ndim:
        distribution = distribution.expand(current.shape[: current.ndim - distribution.event_dim])
    sample(name, distribution)


class StagedProposal:
    """A proposal's sites as functions of the present values of an SLP's latents."""

    def __init__(self, slp: SLP, names: tuple[str, ...], program: Callable[[Any], None]) -> None:
        self._names, self._space = names, slp.space
        self._current = {
            site.name: variable(("current", site.name), site.value.shape, site.value.dtype)
            for site in slp.latents
        }
        bindings = slp.pinned | {name: Symbol(node) for name, node in self._current.items()}
        run = Registry(Model(lambda: program(bindings))).follow((), _reject_branch)
        if run.failure:
            raise run.failure
        self._sites = {site.name: site for site in run.latents}
        _validate_proposal(slp, names, self._sites)
        self._drawn = [site.value for site in run.latents]
        parameters = (x for site in run.latents for x in site.prior.parameters if x.op)
        #: What is known before any draw: the present values, and parameters that need no other.
        self._known = [
            *self._current.values(),
            *dict.fromkeys(x for x in parameters if set(self._drawn).isdisjoint(ancestors([x]))),
        ]
        values = dict(zip(self._current.values(), slp.space.constrainer.outputs, strict=True))
        self._preparation = Program(
            [slp.space.position],
            [*slp.space.log_jacobian.outputs, *substitute(self._known, values)],
        )
        self._get_completion = functools.cache(self._build_completion)

    def move(
        self, target: Target, particles: Particles, backend: Backend, single: bool = False
    ) -> tuple[Particles, Info]:
        """Take one step. With `single`, each chain changes one random element."""
        log_jacobian, *known = target.run(self._preparation, particles.position)
        drawn = self._sample_sites(target, known, backend)
        masks = self._select_one_element(len(log_jacobian), backend) if single else []
        position, correction = target.run(
            self._get_completion(single), particles.position, *known, *drawn, *masks
        )
        proposed = target.evaluate(position)
        return metropolis(target, particles, proposed, backend, correction + log_jacobian)

    def _build_completion(self, single: bool) -> Program:
        """Return the program for the new position, and log q(x | x') / q(x' | x) |J(x')|.

        It takes the position, the known values, the draws, and with `single` each site's mask. The
        two densities share the parameters that depend on no moved site, as in a Gibbs step.
        """
        space, current, sites = self._space, self._current, self._sites
        masks = {
            name: variable(("mask", name), site.value.shape, bool) if single else constant(True)
            for name, site in sites.items()
        }
        changed = {
            x: apply(jnp.where, masks[x], sites[x].value, current[x]) if single else sites[x].value
            for x in self._names
        }
        # The role "observed" gives zero density to a reverse move outside the support.
        log_forward = rolled_sum(
            [
                apply(jnp.where, masks[name], replace(x, role="observed").log_prob, constant(0.0))
                for name, x in sites.items()
            ]
        )
        exchange = {current[x]: changed[x] for x in changed}
        exchange |= {sites[x].value: current[x] for x in changed}
        (log_reverse,) = substitute([log_forward], exchange)
        before, after = (
            substitute(
                space.unconstrainer.outputs, {x.value: values[x.name] for x in space.latents}
            )
            for values in (current, current | changed)
        )
        position = apply(_update_position, space.position, *before, *after)
        (log_jacobian,) = substitute(space.log_jacobian.outputs, {space.position: position})
        correction = apply(jnp.subtract, log_reverse, apply(jnp.add, log_forward, log_jacobian))
        known = {x: variable(("known", i), x.shape, x.dtype) for i, x in enumerate(self._known)}
        inputs = [
            space.position,
            *known.values(),
            *self._drawn,
            *(masks.values() if single else ()),
        ]
        return Program(inputs, substitute([position, correction], known))

    def _sample_sites(self, target: Target, known: list[Array], backend: Any) -> list[Array]:
        chain_count, drawn = len(known[0]), list[Array]()
        if backend.xp is np:
            values = {
                node: np.moveaxis(x, 0, -1) for node, x in zip(self._known, known, strict=True)
            }
            for site in self._sites.values():
                values[site.value] = draw_site(site, values, chain_count, backend.rng)
            return [np.moveaxis(values[node], -1, 0) for node in self._drawn]
        for site in self._sites.values():
            inputs = [_KEY, *self._known, *self._drawn[: len(drawn)]]
            key_data = (backend.uniform(chain_count, 2) * 2**32).astype(np.uint32)
            sampler = Program(inputs, [site.prior.call(_sample_with_key, _KEY)])
            drawn.append(target.run(sampler, key_data, *known, *drawn)[0].astype(site.value.dtype))
        return drawn

    def _select_one_element(self, chain_count: int, backend: Backend) -> list[Array]:
        """Return a mask for each site, which together select one element for each chain."""
        for name, site in self._sites.items():
            if site.log_prob.shape != site.value.shape:
                raise ValueError(f"To move one element of {name!r}, propose each independently.")
        ends = np.cumsum([site.value.size for site in self._sites.values()])
        mask = backend.xp.floor(ends[-1] * backend.uniform(chain_count, 1)) == np.arange(ends[-1])
        return [
            mask[:, end - node.size : end].reshape(chain_count, *node.shape)
            for node, end in zip(self._drawn, ends, strict=True)
        ]


_KEY: Node = variable(("key",), (2,), np.uint32)


@run_cache(256)
def stage_proposal(
    template: Callable[..., None], function: Callable[..., Any], slp: SLP, names: tuple[str, ...]
) -> StagedProposal:
    """Return the cached staging of the program `template(function, names, values)`."""
    return StagedProposal(slp, names, functools.partial(template, function, names))


def _update_position(position: Array, before: Array, after: Array) -> Array:
    """Return `after`, but `position` where `after` equals `before`, which has rounding error.

    The coordinates of an unmoved site change too if its support depends on a moved one.
    """
    return jnp.where(after == before, position, after)


def _sample_with_key(distribution: dist.Distribution, key_data: Any) -> Any:
    return distribution.sample(jax.random.wrap_key_data(key_data, impl="threefry2x32"))


def _get_event_dim(distribution: dist.Distribution) -> np.ndarray:
    support = distribution.support
    return np.asarray(getattr(support, "base_constraint", support).event_dim)


def _reject_branch(fork: Fork) -> int:
    raise ModelError(
        f"A proposal cannot branch on a sampled value; use jnp.where.{fork.decision.source}"
    )


def _validate_proposal(slp: SLP, names: tuple[str, ...], proposed: Mapping[str, Site]) -> None:
    """Raise `ModelError` unless `proposed` matches the sites `names` in shape and support."""
    for site in slp.latents:
        name = site.name
        proposed_site = proposed.get(site.name)
        columns = slp.space.slices[site.name]
        if proposed_site is None:
            if name in names:
                raise ModelError(f"The proposal does not sample {name!r}, which its step covers.")
        elif name not in names:
            if columns.stop > columns.start:
                raise ModelError(
                    f"The proposal samples {name!r}, which its step does not cover."
                    f"{proposed_site.source}"
                )
        elif (proposed_site.value.shape, proposed_site.is_discrete) != (
            site.value.shape,
            site.is_discrete,
        ):
            kind = "discrete" if site.is_discrete else "continuous"
            raise ModelError(
                f"The proposal for {name!r} must be {kind} with shape {site.value.shape}, "
                f"but draws {proposed_site.value.dtype} with shape {proposed_site.value.shape}."
                f"{proposed_site.source}"
            )
        elif (
            columns.stop - columns.start < site.value.size
            and not proposed_site.prior.call(_get_event_dim).value
        ):
            raise ModelError(
                f"The elements of {name!r} constrain each other, so its proposal must have the "
                f"same kind of support, as a Dirichlet has for a simplex.{proposed_site.source}"
            )
