"""Turning NumPyro's messages into statements, and rejecting invalid ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.errors import ModelError
from upix.graph import Node, Symbol, constant, record, variable
from upix.graph.recording.broadcasting import cast_node
from upix.graph.recording.tracer import as_node
from upix.staging.distribution import (
    StagedDistribution,
    compute_checked_log_density,
    compute_log_density,
    convert_to_wide_node,
    get_value_dtype,
)
from upix.staging.observations import (
    check_column_broadcast,
    convert_observation,
    is_one_sided_broadcast,
)
from upix.staging.point_masses import compose_value, has_point_mass
from upix.staging.source import Source
from upix.staging.statements import Output, Site, Statement
from upix.staging.supports import CENSORED, get_mask, has_mask, rewrap, unwrap


@dataclass(frozen=True)
class MaskedLatent:
    """A latent whose prior does not count in the log density where `is_masked`.

    The site keeps its whole prior, so that it can be drawn from. Once the path is known, a factor
    cancels the prior of the masked elements that the model reads.
    """

    site: Site
    #: One flag for each batch element of the unwrapped prior.
    is_masked: Node
    #: The error message if the site cannot have a flat prior.
    flat_prior_error: str | None = None


class SiteBuilder:
    """The statements of one `sample` message, and in `value` the node that stands for it."""

    def __init__(self, message: Mapping[str, Any], source: Source) -> None:
        self.statements: list[Statement] = []
        self.masked_latents: list[MaskedLatent] = []
        self._source, self._frames = source, message["cond_indep_stack"]
        self._plates = tuple((frame.name, frame.size) for frame in self._frames)
        name, distribution = message["name"], message["fn"]
        scale = None if message["scale"] is None else convert_to_wide_node(message["scale"])
        # Data that are being simulated are only drawn, so their mask needs no flat prior.
        self._is_simulated = message["is_observed"] and message["value"] is None
        if sample_shape := message["kwargs"].get("sample_shape"):
            distribution = distribution.expand_by(tuple(map(operator.index, sample_shape)))

        if isinstance(unwrap(distribution), dist.Unit):
            staged = StagedDistribution.of(distribution)
            self.value = cast_node(staged.call(compute_log_density, constant(np.empty(0))), float)
            self._add_site(name, "factor", self.value, distribution, scale)
        elif message["value"] is not None:
            self.value = convert_observation(name, distribution, message["value"], source)
            self._add_site(name, "observed", self.value, distribution, scale)
        else:
            self.value = self._add_latent(name, distribution)
            if isinstance(unwrap(distribution), dist.IntervalCensoredDistribution):
                # Its draw is one number, and its `log_prob` takes a pair.
                return
            if scale is not None and self.value.size:
                self._add_scale_factor(name, distribution, scale)
        if scale is not None:
            self._check_scale(name, distribution, scale)

    def _add_site(
        self, name: str, role: Any, value: Node, distribution: Any, scale: Node | None = None
    ) -> Site:
        staged = None if role == "factor" else StagedDistribution.of(distribution)
        site = Site(name, role, value, staged, self._source, scale, self._plates)
        check_column_broadcast(site, distribution, self._frames)
        self.statements.append(site)
        return site

    def _add_factor(self, name: str, log_weight: Node) -> None:
        site = Site(name, "factor", log_weight, None, self._source, plates=self._plates)
        self.statements.append(site)

    def _add_latent(
        self, name: str, distribution: dist.Distribution, flat_prior_error: str | None = None
    ) -> Node:
        base, shape = unwrap(distribution), tuple(map(operator.index, distribution.shape()))
        if isinstance(base, dist.ImproperUniform):
            raise ModelError(
                f"Site {name!r} has an improper prior, which leaves the evidence undefined. "
                f"Give it a wide proper one.{self._source}"
            )
        if not math.prod(shape):
            return self._add_output(name, np.empty(shape, get_value_dtype(distribution)))
        if isinstance(base, dist.Delta):
            point = self._add_output(name, jnp.broadcast_to(base.v, shape))
            self._add_factor(name, convert_to_wide_node(distribution.log_prob(Symbol(point))))
            return point
        if isinstance(base, CENSORED) or has_point_mass(base):
            return self._add_compound(name, distribution, shape[: len(shape) - base.event_dim])
        value = variable(name, shape, get_value_dtype(distribution))
        if self._is_simulated or not has_mask(distribution):
            self._add_site(name, "latent", value, distribution)
            return value
        site = self._add_site(name, "latent", value, rewrap(base, distribution))
        is_masked = jnp.broadcast_to(~get_mask(distribution), shape[: len(shape) - base.event_dim])
        self.masked_latents.append(MaskedLatent(site, as_node(is_masked), flat_prior_error))
        return value

    def _add_compound(
        self, name: str, distribution: dist.Distribution, batch_shape: tuple[int, ...]
    ) -> Node:
        """Add a latent whose `log_prob` is no density, as ordinary latents with the same draws."""
        base, mask = unwrap(distribution), get_mask(distribution)
        if isinstance(base, CENSORED):
            is_exact = ~getattr(base, "censored", jnp.asarray(True))
            uncensored = base.base_dist.expand(batch_shape).mask(mask & is_exact)
            flat_prior_error = (
                "is censored but not observed. Use its base distribution for a latent"
            )
            return self._add_latent(name, uncensored, flat_prior_error)

        def sample_part(suffix: str, part: dist.Distribution) -> Symbol:
            if has_mask(distribution):
                extra_axes = (1,) * (len(part.batch_shape) - len(batch_shape))
                part = part.mask(mask.reshape(mask.shape + extra_axes))
            flat_prior_error = "is part of a masked distribution with a point mass. Remove the mask"
            return Symbol(self._add_latent(f"{name}.{suffix}", part, flat_prior_error))

        return self._add_output(name, compose_value(base, batch_shape, sample_part))

    def _add_output(self, name: str, value: Any) -> Node:
        self.statements.append(Output(name, node := as_node(value), self._source))
        return node

    def _add_scale_factor(self, name: str, distribution: dist.Distribution, scale: Node) -> None:
        """Add scale × log prior, less the one log prior that the site itself counts."""
        term = StagedDistribution.of(distribution).call(compute_checked_log_density, self.value)
        copy_count = math.prod(np.broadcast_shapes(term.shape, scale.shape)) // term.size
        self._add_factor(name, record(lambda x, s: x * (s - 1 / copy_count), term, scale))

    def _check_scale(self, name: str, distribution: dist.Distribution, scale: Node) -> None:
        event_dim = 0 if isinstance(unwrap(distribution), dist.Unit) else distribution.event_dim
        value_shape = self.value.shape[: len(self.value.shape) - event_dim]
        shape = np.broadcast_shapes(value_shape, tuple(map(int, distribution.batch_shape)))
        if not is_one_sided_broadcast(scale.shape, shape):
            raise ModelError(
                f"Site {name!r} has a scale of shape {scale.shape}, which does not fit its terms "
                f"of shape {shape}.{self._source}"
            )


def create_outputs(name: str, value: Any, source: Source) -> Iterator[Output]:
    """A value as named arrays. Parts that make no one array are `name.key` or `name[0]`."""
    if value is None:
        return
    parts = jax.tree.leaves(value)
    numeric = all(isinstance(x, int | float | np.number | np.bool_ | jax.Array) for x in parts)
    if isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, part in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from create_outputs(f"{name}.{key}", part, source)
    elif isinstance(value, list | tuple) and any(hasattr(x, "shape") for x in parts):
        flat = numeric and all(np.isscalar(x) or hasattr(x, "shape") for x in value)
        if flat and len({jnp.shape(x) for x in value}) == 1:
            yield Output(name, as_node(jnp.stack(value)), source)
            return
        for index, part in enumerate(value):
            yield from create_outputs(f"{name}[{index}]", part, source)
    elif isinstance(value, jax.Array):
        yield Output(name, as_node(value), source)
    else:
        array = _convert_if_numeric(value) if numeric or hasattr(value, "dtype") else None
        yield Output(name, str(value) if array is None else constant(array), source)


def _convert_if_numeric(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None
