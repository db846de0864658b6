"""Any `sample` statement as a function of concrete arrays, staged once for each form."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from upix.caching import run_cache
from upix.graph import Node, Symbol, apply, constant, rolled_sum, substitute, variable
from upix.graph.eager import Concrete, as_concrete
from upix.graph.eager.host_function import HostFunction
from upix.graph.node import get_aval
from upix.graph.recording.tracer import recording
from upix.slp.pointwise import find_counted_terms
from upix.slp.replicas import create_replica
from upix.slp.space import Space
from upix.staging.distribution import StagedDistribution, get_value_dtype, split_distribution
from upix.staging.observations import convert_observation
from upix.staging.sites import SiteBuilder
from upix.staging.source import Source
from upix.staging.statements import Output, Site
from upix.staging.supports import unwrap

_WIDE_DTYPES = {"f": np.dtype(np.float64), "i": np.dtype(np.int64), "u": np.dtype(np.int64)}


class SiteFunction:
    """The statements of a site whose name is empty, as functions of `inputs`.

    A distribution with a point mass has several latents, whose names are suffixes.
    """

    def __init__(self, inputs: Sequence[Node], built: SiteBuilder) -> None:
        self.inputs, self.value = inputs, built.value
        self.sites = [x for x in built.statements if isinstance(x, Site)]
        self.latents = [site for site in self.sites if site.role == "latent"]
        #: Not empty if the site's value is computed from its latents, or if it has none.
        self.outputs = [x for x in built.statements if isinstance(x, Output)]
        statements: list[Site | Output] = [*self.latents, *self.outputs]
        self._results = [self.value, *(x.nodes[0] for x in statements)]
        self.masked_count = rolled_sum([apply(jnp.any, x.is_masked) for x in built.masked_latents])

    @cached_property
    def space(self) -> Space:
        return Space(self.latents)

    @cached_property
    def evaluate_position(self) -> HostFunction:
        """(*inputs, position) → log density, `masked_count`, `value`, *latents, *outputs."""
        values, jacobians = self.space.mapping
        terms = substitute([site.log_prob for site in self.sites], values)
        outputs = substitute(self._results, values)
        outputs = [rolled_sum([*terms, *jacobians]), self.masked_count, *outputs]
        return HostFunction([*self.inputs, self.space.position], outputs)

    @cached_property
    def evaluate_values(self) -> HostFunction:
        """(*inputs, *latents) → the first site's log density, `value`, *latents, *outputs."""
        term = self.sites[0].log_prob if self.sites else constant(0.0)
        inputs = [*self.inputs, *(site.value for site in self.latents)]
        return HostFunction(inputs, [term, *self._results])

    @cached_property
    def replica(self) -> Site:
        """For an observed site, the latent that replicates its data."""
        with recording():
            return create_replica(self.sites[0])

    @cached_property
    def counted_terms(self) -> Node | None:
        """Which terms of an observed site no mask hides; None if all."""
        distribution = self.sites[0].distribution
        mask = distribution.call(find_counted_terms) if distribution else None
        return None if mask is None or (mask.is_constant and mask.value.all()) else mask

    def bind_site(self, site: Site, prefix: str, arrays: Sequence[np.ndarray]) -> Site:
        """Return the latent `site` under its full name, with `arrays` in place of the inputs."""
        name = prefix + site.name
        bound = site.given(dict(zip(self.inputs, map(constant, arrays), strict=True)))
        value = variable(name, site.value.shape, site.value.dtype)
        return Site(name, "latent", value, bound.distribution, Source.of_caller())


def find_site_function(message: Mapping[str, Any]) -> tuple[SiteFunction, list[Concrete]]:
    """Return the function of NumPyro's `sample` message, and the values of its inputs."""
    distribution, data, scale = message["fn"], message["value"], message["scale"]
    if sample_shape := message["kwargs"].get("sample_shape"):
        distribution = distribution.expand_by(tuple(map(operator.index, sample_shape)))
    form, operands = split_distribution(distribution, _widen)
    has_data = data is not None and not isinstance(unwrap(distribution), dist.Unit)
    if has_data:
        operands.append(convert_data(message["name"], distribution, data))
    if scale is not None:
        operands.append(_widen(scale))
    avals = tuple([x.aval for x in operands])
    frames = tuple(message["cond_indep_stack"])
    function = _build_site_function(
        form, avals, has_data, scale is not None, message["is_observed"], frames
    )
    return function, operands


def convert_data(name: str, distribution: dist.Distribution, data: Any) -> Concrete:
    """Return `convert_observation` of `data`, skipping it where it would change nothing."""
    if type(data) in (np.ndarray, Concrete, float, int, np.float64, np.int64):
        array = as_concrete(data)
        is_typed = array.value.dtype == get_value_dtype(distribution)
        if is_typed and (type(data) is Concrete or not np.isnan(array.value).any()):
            return array
    converted = as_concrete(convert_observation(name, distribution, data, Source.of_caller()).value)
    converted.sources = data.sources if type(data) is Concrete else 0
    return converted


def _widen(value: Any) -> Concrete:
    array = as_concrete(value)
    wide = array.value.astype(_WIDE_DTYPES.get(array.dtype.kind, array.dtype), copy=False)
    return Concrete(wide, get_aval(wide.shape, wide.dtype), array.sources)


@run_cache(2048)
def _build_site_function(
    form: Any,
    avals: tuple[Any, ...],
    has_data: bool,
    has_scale: bool,
    is_observed: bool,
    frames: tuple[Hashable, ...],
) -> SiteFunction:
    inputs = [variable(("input", i), aval.shape, aval.dtype) for i, aval in enumerate(avals)]
    parameters = inputs.copy()
    scale = Symbol(parameters.pop()) if has_scale else None
    data = Symbol(parameters.pop()) if has_data else None
    with recording():
        distribution = StagedDistribution(form, tuple(parameters)).build()
        message = create_message("", distribution, data)
        message.update(scale=scale, is_observed=is_observed, cond_indep_stack=frames)
        return SiteFunction(inputs, SiteBuilder(message, Source.of_caller()))


def create_message(name: str, distribution: dist.Distribution, data: Any) -> dict[str, Any]:
    """Return the fields that UPIX reads of the message for a site that no handler has changed."""
    return {
        "name": name,
        "fn": distribution,
        "value": data,
        "is_observed": data is not None,
        "scale": None,
        "kwargs": {},
        "cond_indep_stack": (),
    }
