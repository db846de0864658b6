"""The Jacobian of a map between values of sites, in the measure that their densities use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from upix.api import Site

# Supports with fewer degrees of freedom than elements, besides the simplex.
_MANIFOLD_SUPPORTS = (
    constraints.zero_sum,
    *map(
        type,
        (
            constraints.corr_cholesky,
            constraints.corr_matrix,
            constraints.lower_cholesky,
            constraints.positive_definite,
        ),
    ),
)


def get_event_support(site: Site) -> Any:
    """Return the support of one event of `site`."""
    support = site.prior.build().support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


class Chart:
    """Coordinates for a continuous site: its elements, less any that the others determine."""

    def __init__(self, site: Site) -> None:
        support, shape = get_event_support(site), site.value.shape
        self._is_simplex = support is constraints.simplex
        self._transform = biject_to(support) if isinstance(support, _MANIFOLD_SUPPORTS) else None
        if self._is_simplex:
            shape = (*shape[:-1], shape[-1] - 1)
        self._shape = self._transform.inverse_shape(shape) if self._transform else shape
        self.dimension = int(np.prod(self._shape))

    def get_coordinates(self, value: Any) -> Any:
        if self._transform:
            return self._transform.inv(value).ravel()
        return (value[..., :-1] if self._is_simplex else value).ravel()

    def shift_value(self, value: Any, shift: Any) -> Any:
        """Return the value whose coordinates are greater by `shift`."""
        shift = shift.reshape(self._shape)
        if self._transform:
            return self._transform(self._transform.inv(value) + shift)
        if self._is_simplex:
            shift = jnp.concatenate([shift, -shift.sum(axis=-1, keepdims=True)], axis=-1)
        return value + shift

    def compute_log_volume(self, value: Any) -> Any:
        """Return the log density of the site's own measure in these coordinates."""
        if not self._transform:
            return 0.0
        return self._transform.log_abs_det_jacobian(self._transform.inv(value), value).sum()


def compute_jacobian(
    function: Callable[..., Sequence[Any]],
    before: Sequence[Chart | None],
    after: Sequence[Chart | None],
    *values: Any,
) -> list[Any]:
    """Return the Jacobian matrix of `function` at `values`, and a term for its log determinant.

    `before` and `after` have the chart of each input and output, or None for a discrete one.
    """
    ends = np.cumsum([0, *(chart.dimension if chart else 0 for chart in before)])

    def apply_shifted(shift: Any) -> Any:
        shifted = [
            chart.shift_value(value, shift[start:stop]) if chart else value
            for chart, value, start, stop in zip(before, values, ends, ends[1:], strict=False)
        ]
        pairs = zip(after, function(*shifted), strict=True)
        return jnp.concatenate([jnp.zeros(0), *(c.get_coordinates(x * 1.0) for c, x in pairs if c)])

    def sum_log_volumes(charts: Sequence[Chart | None], values: Sequence[Any]) -> Any:
        return sum((c.compute_log_volume(x) for c, x in zip(charts, values, strict=True) if c), 0.0)

    log_volume_ratio = sum_log_volumes(after, function(*values)) - sum_log_volumes(before, values)
    return [jax.jacfwd(apply_shifted)(jnp.zeros(ends[-1])), log_volume_ratio]
