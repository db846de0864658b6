"""The index of each latent element and of its expected sufficient statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from upix import ModelError
from upix.analysis import unwrap
from upix.api import Site
from upix.graph import Node, apply, take_row, take_rows, variable
from upix_vmp.families import FAMILIES

_MAX_STATES = 1024


class Layout:
    """Continuous elements are in the vector `x`, and discrete ones in `z`.

    The *moments* are the expected sufficient statistics: 1, log x, log(1 − x), x (1/x for an
    inverse gamma), the indicators of each z's values, and the squared residuals of normal sites.
    """

    def __init__(self, latents: Sequence[Site]) -> None:
        self.latents = latents
        self.families = {site.name: _get_family(site) for site in latents}
        #: The indices of each site's elements in `x` or `z`, in the site's shape.
        self.elements: dict[str, np.ndarray] = {}
        #: Each latent as a slice of `x` or `z`: a memo for `substitute`.
        self.values: dict[Node, Node] = {}
        continuous = [site for site in latents if not site.is_discrete]
        discrete = [site for site in latents if site.is_discrete]
        self.x, self.z = self._pack(continuous, np.float64), self._pack(discrete, np.int64)
        #: The family of each element of `x`.
        self.kinds = np.repeat(
            np.array([self.families[site.name] for site in continuous], str),
            [site.value.size for site in continuous],
        )
        self.powers = (self.kinds == "Gamma") * 1.0 - (self.kinds == "InverseGamma")
        bounds = [np.reshape(site.bounds, (2, -1)) for site in discrete]
        self.lowest, highest = np.hstack([np.empty((2, 0)), *bounds]).astype(int)
        self.counts = highest - self.lowest + 1

        size = self.x.size
        self.log, self.log_complement, self.power = 1 + np.arange(3 * size).reshape(3, size)
        self.first_indicator = 1 + 3 * size + np.cumsum(self.counts) - self.counts
        self.first_residual = 1 + 3 * size + int(self.counts.sum())
        #: Which columns of an affine form, and of a logarithmic one, have known expectations.
        self.affine_columns = np.r_[True, self.kinds == "Normal"]
        self.log_columns = np.r_[True, self.kinds != "Normal", self.kinds == "Beta"]

    def _pack(self, sites: Sequence[Site], dtype: Any) -> Node:
        joined = variable(("latents",), (sum(site.value.size for site in sites),), dtype)
        start = 0
        for site in sites:
            shape = site.value.shape
            indices = start + np.arange(math.prod(shape))
            self.elements[site.name] = indices.reshape(shape)
            rows = take_rows(joined, indices) if shape else take_row(joined, start)
            self.values[site.value] = apply(_reshape, rows, static=(shape,)) if shape else rows
            start += len(indices)
        return joined


def get_prior_type(site: Site) -> type:
    return type(unwrap(site.prior.build()))


def make_conjugacy_error(site: Site, reason: str) -> ModelError:
    return ModelError(
        f'Site {site.name!r} is not conjugate, which method "vmp" needs: {reason}. '
        f"Change the model, or use another method.{site.source}"
    )


def _get_family(site: Site) -> str:
    kind = get_prior_type(site)
    if site.is_discrete:
        low, high = site.bounds
        if not (high - low < _MAX_STATES).all():
            raise make_conjugacy_error(site, f"its range is not fixed or over {_MAX_STATES} values")
        return "Categorical"
    if not (posterior := kind in FAMILIES and FAMILIES[kind].posterior):
        expected = "normal, gamma, inverse gamma, beta or Dirichlet"
        raise make_conjugacy_error(site, f"its prior is {kind.__name__}, not {expected}")
    return posterior


def _reshape(shape: tuple[int, ...], array: Any) -> Any:
    return array.reshape(shape)
