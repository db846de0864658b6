"""Collapsing the continuous latents of an SLP, and their recovery."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import numpyro.distributions as dist

from upix.analysis import Guard, StagedDistribution
from upix.api import SLP, Site, Unsuitable, Values, run_cache
from upix.graph import Program, match_lookup
from upix_collapse.block import Block, Elimination, find_blocks, find_dependents, get_stem
from upix_collapse.conjugacy import integrate_conjugate
from upix_collapse.dense import integrate_dense, is_linear_gaussian
from upix_collapse.reparameterization import reparameterize_block

type Treatment = Literal["integrated", "reparameterized"]

# Integrating a block out typically improves mixing by an order of magnitude.
_MAX_COST_RATIO, _COSTED_BATCH_SIZE = 16, 1024


class CollapsedSLP(SLP):
    """`source` with `block` eliminated, which leaves its path and evidence as they are.

    It has no outputs. `source` is `original`, or another collapsed form of it.
    """

    def __init__(
        self, source: SLP, block: Block, treatment: Treatment, elimination: Elimination
    ) -> None:
        super().__init__(source.registry, source.parent, source.path, (), (), source.ending)
        nested = source if isinstance(source, CollapsedSLP) else None
        self.source, self._block, self._elimination = source, block, elimination
        self.original: SLP = nested.original if nested else source
        #: What was done to each site. An integrated site is absent. A reparameterized one has the
        #: same name and shape, and a standard normal prior.
        self.treatments: dict[str, Treatment] = dict(nested.treatments) if nested else {}
        self.treatments |= {site.name: treatment for site in block.sites}

    @cached_property
    def statements(self) -> tuple[Site | Guard, ...]:
        removed = set(_find_readers(self.source, self._block))
        first = self._block.sites[0]
        standardized = {
            site: replace(
                site, distribution=StagedDistribution.of(dist.Normal().expand(site.value.shape))
            )
            for site in self._block.sites
            if self.treatments[site.name] == "reparameterized"
        }
        kept = [
            standardized.get(x, x)
            for x in self.source.sites
            if x in standardized or x not in removed
        ]
        factors = [
            Site(f"collapsed {first.name} {index}", "factor", node, None, first.source)
            for index, node in enumerate(self._elimination.log_factors)
        ]
        return (*kept, *self.source.guards, *factors)

    @property
    def label(self) -> str:
        return self.original.label

    def restore_block(self, values: Values, count: int, rng: np.random.Generator) -> Values:
        """Return `count` draws of the latents of `source`, given `values` of this SLP's."""
        parameters = self._parameter_program(*(values[site.name] for site in self.latents))
        parameters = [np.broadcast_to(x, (count, *x.shape[1:])) for x in parameters]
        with np.errstate(all="ignore"):
            return values | self._block.split_values(self._elimination.draw(rng, *parameters))

    @cached_property
    def _parameter_program(self) -> Program:
        return Program([site.value for site in self.latents], self._elimination.parameters)

    def __reduce__(self) -> tuple[Any, ...]:
        return collapse_latents, (self.original, self.treatments)


def collapse_latents(slp: SLP, names: Collection[str] | None = None) -> SLP:
    """Return `slp` with latents integrated out or reparameterized, and the same path and evidence.

    Sites whose names differ only in their digits, such as `level_0` and `level_1`, form one block.
    So do sites of one family that the model concatenates.

    Args:
        slp: Returned as it is if nothing applies.
        names: The blocks to collapse, by the name of any site; by default all for which it pays.
            A name that no latent of `slp` matches is ignored. The `treatments` of another
            `CollapsedSLP` also fix how each block is treated.

    Raises:
        Unsuitable: A block in `names` cannot be collapsed.
    """
    if names is None:
        return _collapse_blocks(slp, None)
    treatments = names if isinstance(names, Mapping) else dict.fromkeys(names)
    return _collapse_blocks(slp, frozenset((get_stem(x), t) for x, t in treatments.items()))


def restore_latents(
    collapsed: SLP, values: Values, rng: np.random.Generator, count: int | None = None
) -> Values:
    """Return draws of the original latents, given `values` of the latents of `collapsed`.

    `count` is the number of draws. It is needed only if `values` is empty.
    """
    if not isinstance(collapsed, CollapsedSLP):
        return values
    if count is None and not values:
        raise ValueError("count is required, because values is empty")
    count = len(next(iter(values.values()))) if count is None else count
    return restore_latents(
        collapsed.source, collapsed.restore_block(values, count, rng), rng, count
    )


@run_cache(256)
def _collapse_blocks(slp: SLP, requests: frozenset[tuple[str, Treatment | None]] | None) -> SLP:
    is_requested = requests is not None
    # Each block to collapse, and the treatment that it must have, if any.
    treatments: dict[Block, Treatment | None] = {}
    # A prior depends only on earlier sites, so eliminating a later one may free an earlier.
    for block in reversed(find_blocks(slp)):
        stems = {get_stem(site.name) for site in block.sites}
        if matches := [treatment for stem, treatment in requests or () if stem in stems]:
            treatments[block] = matches[0]
        # A single scalar is the same in all SLPs, and is cheaper to sample than to collapse.
        if not is_requested and any(x.value.shape or x.name not in stems for x in block.sites):
            treatments[block] = None
    reasons: dict[Block, Unsuitable] = {}

    def list_pending(current: SLP, treatment: Treatment) -> list[Block]:
        done = current.treatments if isinstance(current, CollapsedSLP) else {}
        blocks = [block for block in treatments if block.sites[0].name not in done]
        return [block for block in blocks if treatments[block] in (None, treatment)]

    def collapse_each(current: SLP, treatment: Treatment) -> SLP:
        for block in list_pending(current, treatment):
            try:
                current = _collapse_separable(current, block, treatment, is_requested)
            except Unsuitable as error:
                reasons[block] = error
        return current

    collapsed = collapse_each(slp, "integrated")
    if pending := list_pending(collapsed, "integrated"):
        sites = _select_linear_sites(slp, list_pending(slp, "integrated"), is_requested)
        if any(block.sites[0] in sites for block in pending):
            with suppress(Unsuitable):
                dense = _collapse_dense(slp, Block(sites), is_requested)
                collapsed = collapse_each(dense, "integrated")
    collapsed = collapse_each(collapsed, "reparameterized")
    failed = list_pending(collapsed, "integrated") + list_pending(collapsed, "reparameterized")
    if is_requested and failed:
        name = failed[0].sites[0].name
        raise Unsuitable(f"site {name!r} cannot be collapsed, because {reasons[failed[0]]}")
    return collapsed


def _collapse_separable(slp: SLP, block: Block, treatment: Treatment, is_requested: bool) -> SLP:
    readers = _find_checked_readers(slp, block, is_requested)
    if treatment == "integrated":
        return CollapsedSLP(slp, block, treatment, integrate_conjugate(block, readers))
    if isinstance(slp, CollapsedSLP) and treatment in slp.treatments.values():
        raise Unsuitable("another site is reparameterized")
    nodes = find_dependents((x for site in readers for x in site.nodes), block.indices)
    if block.size == 1 and not is_requested and not any(map(match_lookup, nodes)):
        raise Unsuitable("one element does not show whether several would be independent")
    return CollapsedSLP(
        slp, block, treatment, reparameterize_block(slp, block, readers, is_requested)
    )


def _select_linear_sites(slp: SLP, blocks: list[Block], is_requested: bool) -> list[Site]:
    """Return the sites of as many `blocks` as are jointly linear-Gaussian, chosen greedily."""
    sites: list[Site] = []
    for candidate in blocks:
        with suppress(Unsuitable):
            block = Block([*candidate.sites, *sites])
            if is_linear_gaussian(block, _find_checked_readers(slp, block, is_requested)):
                sites = list(block.sites)
    return sites


def _collapse_dense(slp: SLP, block: Block, is_requested: bool) -> SLP:
    readers = _find_readers(slp, block)
    elimination = integrate_dense(block, readers)
    if not is_requested:
        inputs = [site.value for site in slp.latents]
        old, new = (
            Program(inputs, outputs).cost(_COSTED_BATCH_SIZE, compiled=False)
            for outputs in ([site.log_prob for site in readers], elimination.log_factors)
        )
        if new > _MAX_COST_RATIO * old:
            raise Unsuitable(f"its integral costs {new / old:.0f} times its density")
    return CollapsedSLP(slp, block, "integrated", elimination)


def _find_readers(slp: SLP, block: Block) -> list[Site]:
    """Return the sites whose log density depends on `block`, including its own."""
    dependents = find_dependents((x for site in slp.sites for x in site.nodes), block.indices)
    return [site for site in slp.sites if not dependents.isdisjoint(site.nodes)]


def _find_checked_readers(slp: SLP, block: Block, is_requested: bool) -> list[Site]:
    """As `_find_readers`, but raise `Unsuitable` if the rest of `slp` needs `block`."""
    if any(site.is_discrete for site in block.sites):
        raise Unsuitable("it is discrete")
    conditions = [guard.condition for guard in slp.guards]
    if not find_dependents(conditions, block.indices).isdisjoint(conditions):
        raise Unsuitable("a decision depends on it")
    readers = _find_readers(slp, block)
    for site in readers:
        if site.role == "latent" and site.value not in block.indices:
            raise Unsuitable(f"the prior of site {site.name!r} depends on it")
    if not is_requested and len(readers) == len(block.sites):
        raise Unsuitable("the likelihood does not depend on it")
    return readers
