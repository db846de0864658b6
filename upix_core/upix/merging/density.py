"""The log joint density of a merged program, in array form."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.graph import MIN_ROLLED, Node, Program, ancestors, apply, roll, substitute, take_rows
from upix.graph.recording.broadcasting import reshape_node
from upix.merging.activity import Activity, Literal, build_activity_array, mask_rows
from upix.merging.execution import Predicated
from upix.merging.linear import AffineForms, is_elementwise_select
from upix.merging.normal import build_normal_term
from upix.merging.pooling import build_pooled_term, reduce_to_scalar
from upix.slp.bijections import constrain, unconstrain
from upix.slp.densities import replace_nonfinite
from upix.slp.loops import group_sites, stack_sites
from upix.slp.space import Space
from upix.staging.distribution import compute_checked_log_density
from upix.staging.statements import Site
from upix.staging.supports import unwrap


class DensityBuilder:
    """Builds programs of `space.position`, whose coordinates have the `activities`."""

    def __init__(self, space: Space, activities: Sequence[Activity]) -> None:
        self._space = space
        self._memo = dict(space.mapping[0])
        self._sources = {self._memo[site.value] for site in space.latents}
        self._activities = list(map(self._substitute_activity, activities))
        self._coordinate_of: dict[Activity, int] = {}
        self.is_active = self._build_flags(self._activities)
        self._coordinate_of = {activity: i for i, activity in enumerate(self._activities)}

    def lower(self, nodes: Sequence[Node]) -> list[Node]:
        """Return `nodes`, which read the latents, in array form and in terms of the position."""
        return self._lower(self._substitute(nodes))

    def build_flags(self, activities: Sequence[Activity]) -> Node:
        """Return the Boolean array of `activities`, in terms of the position."""
        return self._build_flags(list(map(self._substitute_activity, activities)))

    def build_density(self, sites: Sequence[Predicated[Site]], zeroes_inactive: bool) -> Program:
        """Return position → log joint, `is_active`.

        Set `zeroes_inactive` if the sites read inactive coordinates, and multiply them by zero.
        """
        scalars = [reduce_to_scalar(site.statement) for site in sites]
        partition = group_sites(scalars, MIN_ROLLED)
        groups = [[sites[index] for index in indexes] for indexes in partition]
        joined, partly_active = [], set[Node]()
        for group, indexes in zip(groups, partition, strict=True):
            if len(group) == 1:
                joined.append(self._substitute_site(group[0].statement))
                continue
            joined.append(stack_sites([scalars[index] for index in indexes], self._substitute))
            rows = self._substitute([node for x in group for node in x.statement.nodes])
            stacked = ancestors(joined[-1].nodes, set(ancestors(rows)))
            if len({x.activity for x in group}) > 1 or any(map(is_elementwise_select, stacked)):
                partly_active.update(stacked)
        roots = [node for site in joined for node in site.nodes]
        forms = AffineForms(roots, self._sources, self._build_flags, partly_active)
        terms = [
            term
            for group, site in zip(groups, joined, strict=True)
            for term in self._build_terms(site, group, forms)
        ]
        position, totals = self._space.position, _sum_terms(terms)
        if zeroes_inactive:
            memo = {position: mask_rows(self.is_active, position), self.is_active: self.is_active}
            (totals,) = substitute([totals], memo)
        return Program([position], [apply(replace_nonfinite, totals), self.is_active])

    def _build_terms(
        self, site: Site, group: Sequence[Predicated[Site]], forms: AffineForms
    ) -> list[Node]:
        """Return the log density of `group`, which `site` stacks, with inactive terms zero."""
        activities, values = [x.activity for x in group], [x.statement.value for x in group]
        if site.role == "latent":
            return [self._build_log_prior(_lower_site(site, forms), group)]
        if len(group) > 1 and any(x.shape != site.value.shape[1:] for x in values):
            data, flags = [x.value for x in values], self.build_flags(activities)
            return [build_pooled_term(_lower_site(site, forms), data, flags)]
        if len(set(activities)) == 1 and (term := build_normal_term(site, forms)):
            return [_mask_terms(self.build_flags(activities[:1]), term)]
        # A few long sites gain more from sufficient statistics than from being stacked.
        if 1 < len(group) <= values[0].size and (terms := self._build_normal_terms(group)):
            return terms
        return [_mask_terms(self.build_flags(activities), _lower_site(site, forms).log_prob)]

    def _build_normal_terms(self, group: Sequence[Predicated[Site]]) -> list[Node]:
        """Return a term for each site if `build_normal_term` applies to all, and otherwise none."""
        sites = [self._substitute_site(x.statement) for x in group]
        roots = [node for site in sites for node in site.nodes]
        forms, terms = AffineForms(roots, self._sources, self._build_flags), []
        for site, predicated in zip(sites, group, strict=True):
            if not (term := build_normal_term(site, forms)):
                return []
            terms.append(_mask_terms(self.build_flags([predicated.activity]), term))
        return terms

    def _substitute_site(self, site: Site) -> Site:
        return replace(site.given(self._memo), role=site.role)

    def _build_log_prior(self, site: Site, group: Sequence[Predicated[Site]]) -> Node:
        spans = [self._space.slices[x.statement.name] for x in group]
        indexes = np.array([np.arange(span.start, span.stop) for span in spans])
        if not indexes.size:
            return _mask_terms(self.build_flags([x.activity for x in group]), site.log_prob)
        shape = site.prior.call(unconstrain, site.value).shape
        coordinates, is_active = (
            reshape_node(take_rows(vector, indexes.ravel()), shape)
            for vector in (self._space.position, self.is_active)
        )
        if all(len({self._activities[index] for index in row}) == 1 for row in indexes):
            flags = take_rows(self.is_active, indexes[:, 0])
            return _mask_terms(flags, site.prior.call(_compute_log_prior, site.value, coordinates))
        return site.prior.call(_compute_elementwise_log_prior, site.value, coordinates, is_active)

    def _substitute(self, nodes: Sequence[Node]) -> list[Node]:
        return substitute(nodes, self._memo)

    def _substitute_activity(self, activity: Activity) -> Activity:
        return tuple(Literal(self._substitute([atom])[0], outcome) for atom, outcome in activity)

    def _lower(self, nodes: Sequence[Node]) -> list[Node]:
        return AffineForms(nodes, self._sources, self._build_flags).lower(nodes)

    def _build_flags(self, activities: Sequence[Activity]) -> Node:
        if any(activities) and all(activity in self._coordinate_of for activity in activities):
            return take_rows(self.is_active, np.array([self._coordinate_of[x] for x in activities]))
        return build_activity_array(activities, self._lower)


def _lower_site(site: Site, forms: AffineForms) -> Site:
    value, *parameters = forms.lower(site.nodes)
    scale = parameters.pop() if site.scale else None
    distribution = site.distribution and replace(site.distribution, parameters=tuple(parameters))
    return replace(site, value=value, distribution=distribution, scale=scale)


def _compute_log_prior(distribution: dist.Distribution, value: Any, coordinates: Any) -> Any:
    if distribution.is_discrete:
        log_prob = compute_checked_log_density(distribution, value).sum()
        return jnp.where((value == coordinates).all(), log_prob, -jnp.inf)
    return distribution.log_prob(value).sum() + constrain(distribution, coordinates)[1]


def _compute_elementwise_log_prior(
    distribution: dist.Distribution, value: Any, coordinates: Any, is_active: Any
) -> Any:
    """Return the log prior of the active elements. The coordinates of the others must be zero."""
    log_slopes = compute_log_slopes(distribution, jnp.zeros(value.shape))
    terms = jnp.where(is_active, unwrap(distribution).log_prob(value), -log_slopes)
    return terms.sum() + constrain(distribution, coordinates)[1]


def compute_log_slopes(distribution: dist.Distribution, coordinates: Any) -> Any:
    """Return the log Jacobian of each element, for a distribution of independent scalars."""
    tangent = jnp.ones(coordinates.shape)
    _, slopes = jax.jvp(lambda x: constrain(distribution, x)[0], (coordinates,), (tangent,))
    return jnp.log(abs(slopes))


def _mask_terms(flags: Node, terms: Node) -> Node:
    """Zero the inactive terms. One flag covers all of `terms`, and several its first axis."""
    return mask_rows(flags, terms if terms.shape else apply(jnp.atleast_1d, terms))


def _sum_terms(terms: Sequence[Node]) -> Node:
    sums = [apply(jnp.sum, term) for term in terms]
    if len(sums) >= 4 * MIN_ROLLED:
        return apply(jnp.sum, roll(sums))
    return functools.reduce(functools.partial(apply, jnp.add), sums)
