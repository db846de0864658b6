"""Properties of a posterior that follow from its sites: smoothness, and log-concavity."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist

from upix.analysis import unwrap, vectorize_sites
from upix.api import SLP, Site, Unsuitable, run_cache
from upix.graph import Node, ancestors
from upix_collapse import Block, find_linear_part
from upix_kernels import is_smooth

#: The parameter in which each family is log-concave, jointly with a continuous value; the operation
#: that must make that parameter from an affine predictor; and the parameters that must be constant.
_FAMILIES: dict[type, tuple[str, str | None, str]] = {
    dist.Normal: ("loc", None, "scale"),
    dist.Logistic: ("loc", None, "scale"),
    dist.MultivariateNormal: ("loc", None, "scale_tril"),
    dist.GaussianRandomWalk: ("mean", None, "scale"),
    dist.BernoulliLogits: ("logits", None, ""),
    dist.BernoulliProbs: ("probs", "logistic", ""),
    dist.BinomialLogits: ("logits", None, "total_count"),
    dist.BinomialProbs: ("probs", "logistic", "total_count"),
    dist.CategoricalLogits: ("logits", None, ""),
    dist.NegativeBinomialLogits: ("logits", None, "total_count"),
    dist.Poisson: ("rate", "exp", ""),
}


def is_differentiable(slp: SLP) -> bool:
    """Return whether the density is smooth in all coordinates, with no guards."""
    return not slp.guards and not slp.space.is_discrete.any() and is_smooth(slp)


@run_cache(256)
def is_log_concave(slp: SLP, given: tuple[Site, ...] = ()) -> bool:
    """Return True for a generalized linear model with log-concave priors on real latents.

    Its posterior has one mode and light tails. The latents in `given` count as constants.
    """
    if slp.guards or slp.space.is_discrete.any():
        return False
    block = Block([site for site in slp.latents if site not in given])
    return all(_is_concave(block, site) for site in vectorize_sites(slp.sites))


def _is_concave(block: Block, site: Site) -> bool:
    def is_constant(nodes: Iterable[Node]) -> bool:
        return block.indices.keys().isdisjoint(ancestors(nodes))

    if is_constant(site.nodes):
        return True
    if not site.distribution or site.scale:
        return False
    family = _FAMILIES.get(type(unwrap(site.prior.build())))
    if not family or (site.role != "latent" and not site.value.is_constant):
        return False
    predictor, *fixed = site.prior.call(_get_parameters)
    # A mask that depends on a latent is a Boolean parameter.
    fixed += [node for node in site.prior.parameters if node.dtype.kind != "f"]
    argument = _invert_link(predictor, family[1])
    if argument is None or not is_constant(fixed):
        return False
    try:
        find_linear_part(block, argument)
    except Unsuitable:
        return False
    return True


def _get_parameters(distribution: dist.Distribution) -> list[Any]:
    base = unwrap(distribution)
    name, _, fixed = _FAMILIES[type(base)]
    return [jnp.asarray(getattr(base, x), float) for x in (name, *fixed.split())]


def _invert_link(node: Node, link: str | None) -> Node | None:
    """Return the argument of the operation `link`. A constant factor of exp is an offset."""
    if link is None:
        return node
    varying = [source for source in node.inputs if not source.is_constant]
    if len(varying) != 1:
        return None
    if node.kind == "broadcast_in_dim" or (link, node.kind) == ("exp", "mul"):
        return _invert_link(varying[0], link)
    return varying[0] if node.kind == link else None
