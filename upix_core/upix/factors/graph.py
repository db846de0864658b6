"""The factor graph of an SLP: its factors, and the latent elements in the scope of each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property

from scipy import sparse

from upix.factors.dependence import Dependence
from upix.factors.terms import Term, split_terms
from upix.slp.slp import SLP
from upix.staging.statements import Guard, Site


class FactorGraph:
    """A factor is one element of a term, and a variable one element of a latent's value.

    The log of prior × likelihood is the sum of all factors, with no Jacobian. Only `latents`
    (all of the SLP's, by default) count as variables.
    """

    def __init__(self, slp: SLP, latents: Sequence[Site] | None = None) -> None:
        self.latents = tuple(slp.latents if latents is None else latents)
        statements: list[Site | Guard] = [*slp.sites, *slp.guards]
        self.terms: list[Term] = [term for s in statements for term in split_terms(s)]
        self.dependence = Dependence([site.value for site in self.latents])
        #: The variable indices of each latent, by name.
        self.slices = {site.name: self.dependence.slices[site.value] for site in self.latents}

    @cached_property
    def factor_slices(self) -> list[slice]:
        """The factor indices of each term."""
        ends = itertools.accumulate((term.node.size for term in self.terms), initial=0)
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    @cached_property
    def incidence(self) -> sparse.csr_array:
        """The boolean incidence matrix: factors × variables."""
        return self.dependence.matrix(*(term.node for term in self.terms))
