"""The functions of an SLP that inference needs, each derived from its statements on first use.

The *prior* is the density of the latents. The *likelihood* is all else: data, factors and the
probabilities of pinned sites. It is zero where a guard fails.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.graph import (
    MIN_ROLLED,
    Node,
    Program,
    ancestors,
    apply,
    constant,
    record,
    roll,
    rolled_sum,
    substitute,
    variable,
)
from upix.graph.rewriting.precision import convert_to_single_precision
from upix.slp.loops import vectorize_sites
from upix.slp.margins import Margins, build_plateau_distances, has_hard_constraint
from upix.slp.missing_data import fill_hidden_nans
from upix.slp.prior import draw_prior
from upix.slp.space import Space
from upix.staging.statements import Guard, Site
from upix.staging.supports import unwrap

_MODE_AT_LOC = (dist.Normal, dist.Cauchy, dist.Laplace, dist.StudentT, dist.Logistic)
_DRAW_COUNT = 64


class Densities:
    """Programs over an SLP's values or positions. In positions, the prior has its Jacobian."""

    def __init__(
        self,
        sites: Sequence[Site],
        guards: Sequence[Guard],
        space: Callable[[], Space],
        dtype: str = "float64",
    ) -> None:
        self._latents = [site for site in sites if site.role == "latent"]
        self._likelihood_sites = [site for site in sites if site.role != "latent"]
        self._guards, self._space = guards, space
        self._cast_outputs = convert_to_single_precision if dtype == "float32" else list

    @cached_property
    def likelihood(self) -> Program:
        """The latents' values → log likelihood, which is NaN where the model is invalid."""
        inputs = [site.value for site in self._latents]
        return Program(
            inputs, self._cast_outputs([self._build_log_likelihood(self._likelihood_sites, list)])
        )

    @cached_property
    def joint(self) -> Program:
        """Position → log prior, log likelihood. Each is finite or minus infinity."""
        evidence = fill_hidden_nans(self._likelihood_sites, self._latents)
        log_likelihood = apply(
            replace_nonfinite, self._build_log_likelihood(evidence, self._substitute_position)
        )
        return Program(
            [self._space().position], self._cast_outputs([self._log_prior, log_likelihood])
        )

    @cached_property
    def gradient(self) -> Program:
        """Position, β → log prior, log likelihood, gradient of log prior + β log likelihood."""
        return create_gradient_program(self.joint)

    @cached_property
    def approach(self) -> Program | None:
        """Position → log prior, minus the distance from where the likelihood is positive.

        None without guards and hard constraints, unless most prior draws have zero likelihood.
        """
        return self._build_approach(map(Margins().build_site_violation, self._constraining_terms))

    @cached_property
    def guard_approach(self) -> Program | None:
        """As `approach`, for the region where the guards hold."""
        return self._build_approach(())

    @cached_property
    def known_approach(self) -> Program | None:
        """As `approach`, but zero for a failure whose distance in continuous latents is unknown."""
        continuous = {site.value for site in self._latents if not site.is_discrete}
        margins = Margins(flat_penalty=0.0), Margins()
        return self._build_approach(
            margins[continuous.isdisjoint(ancestors([term]))].build_site_violation(term)
            for term in self._constraining_terms
        )

    @cached_property
    def plateau_approach(self) -> Program | None:
        """As `approach`, for where no term of the log likelihood is held constant by a clamp."""
        log_probs = (site.log_prob for site in vectorize_sites(self._likelihood_sites))
        distances = build_plateau_distances(log_probs)
        return self._build_approach(distances) if distances else None

    @cached_property
    def _constraining_terms(self) -> list[Node]:
        """The log densities with a hard constraint, or that help to reject most prior draws."""
        terms = [site.log_prob for site in vectorize_sites(self._likelihood_sites)]
        terms = [term for term in terms if not term.is_constant]
        if not terms:
            return []
        flags = [guard.holds for guard in self._guards] + [apply(_is_finite, x) for x in terms]
        draws = draw_prior(self._latents, _DRAW_COUNT, np.random.default_rng(0))
        is_met = np.array(Program([site.value for site in self._latents], flags)(*draws.values()))
        is_rejecting = ~is_met[-len(terms) :].all(axis=1) & (is_met.all(axis=0).mean() < 1 / 8)
        pairs = zip(terms, is_rejecting, strict=True)
        return [term for term, flag in pairs if flag or has_hard_constraint(term)]

    def _build_approach(self, site_violations: Iterable[Node]) -> Program | None:
        terms = [*map(Margins().build_guard_violation, self._guards), *site_violations]
        if all(term.is_constant for term in terms):
            return None
        negative_violation = apply(jnp.negative, rolled_sum(self._substitute_position(terms)))
        return Program([self._space().position], [self._log_prior, negative_violation])

    @cached_property
    def log_likelihood_bound(self) -> float:
        """An upper bound on the log likelihood; infinite if the sites do not give one."""
        bounds = [_bound_log_likelihood(site) for site in vectorize_sites(self._likelihood_sites)]
        return -np.inf if -np.inf in bounds else sum(bounds)

    @cached_property
    def saturated_log_likelihood(self) -> float:
        """An upper bound on the log density of the data and factors, whatever their locations.

        Unlike `log_likelihood_bound`, it also holds for SLPs that differ only in those locations.
        """
        sites = [site for site in self._likelihood_sites if site.role != "pinned"]
        return sum(_bound_over_locations(site) for site in vectorize_sites(sites))

    @cached_property
    def _log_prior(self) -> Node:
        latents = vectorize_sites(self._latents, self._substitute_position)
        terms = self._substitute_position([site.log_prob for site in latents])
        return apply(
            replace_nonfinite,
            apply(jnp.add, rolled_sum(terms), rolled_sum(self._space().mapping[1])),
        )

    def _substitute_position(self, nodes: Sequence[Node]) -> Sequence[Node]:
        return substitute(nodes, self._space().mapping[0])

    def _build_log_likelihood(
        self, sites: Sequence[Site], transform: Callable[[Sequence[Node]], Sequence[Node]]
    ) -> Node:
        evidence = vectorize_sites(sites, transform)
        total = rolled_sum(transform([site.log_prob for site in evidence]))
        holds = transform([guard.holds for guard in self._guards])
        if len(holds) >= 8 * MIN_ROLLED:
            holds = [apply(jnp.all, roll(holds))]
        is_inside = functools.reduce(
            functools.partial(apply, jnp.logical_and), holds or [constant(True)]
        )
        return apply(_restrict_to_region, is_inside, total)


def create_gradient_program(joint: Program) -> Program:
    """Return position, β → the results of `compute_tempered_gradient` for `joint`."""
    inputs = [*joint.inputs, variable(("beta",), (), np.float64)]
    return Program(
        inputs, record(functools.partial(compute_tempered_gradient, joint.trace), *inputs)
    )


def compute_tempered_gradient(
    joint: Callable[[Any], Sequence[Any]], position: Any, beta: Any
) -> list[Any]:
    """Return log p, log L and ∇(log p + β log L) at one `position`. `joint` is JAX code."""
    (log_prior, log_likelihood), pull_back = jax.vjp(lambda x: tuple(joint(x)), position)
    return [log_prior, log_likelihood, *pull_back((jnp.ones_like(log_prior), beta))]


def _is_finite(log_prob: Any) -> Any:
    return jnp.isfinite(log_prob).all()


def replace_nonfinite(log_density: Any) -> Any:
    """Return `log_density`, with minus infinity in place of NaN and plus infinity."""
    return jnp.where(log_density < jnp.inf, log_density, -jnp.inf)


def _restrict_to_region(is_inside: Any, log_density: Any) -> Any:
    return jnp.where(is_inside, log_density, -jnp.inf)


def _bound_log_likelihood(site: Site) -> float:
    term = site.log_prob
    return float(term.value.sum()) if term.is_constant else _bound_over_locations(site)


def _bound_over_locations(site: Site) -> float:
    if not site.distribution or site.scale:
        return np.inf
    if site.is_discrete:
        return 0.0
    at_mode = site.distribution.call(_log_density_at_mode)
    return (
        float(at_mode.value.sum()) * (site.log_prob.size // max(at_mode.size, 1))
        if at_mode.is_constant
        else np.inf
    )


def _log_density_at_mode(distribution: dist.Distribution) -> Any:
    base = unwrap(distribution)
    is_plain = type(base) in _MODE_AT_LOC and base is getattr(distribution, "base_dist", base)
    if not is_plain or isinstance(distribution, dist.Independent | dist.MaskedDistribution):
        return jnp.inf
    base.loc = jnp.zeros(())  # type: ignore[attr-defined]
    return base.log_prob(0.0)
