"""A run that takes its latents from unconstrained coordinates, and sums the log joint density."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist

from upix.graph.eager import Concrete, as_concrete
from upix.graph.recording.tracer import recording
from upix.replay.address import Address, AddressTable, GetCoordinates
from upix.replay.concrete_run import MAX_UNCERTAIN_LOG_PROBABILITY, Abort, ConcreteRun
from upix.replay.constructors import DistributionCache
from upix.replay.site_function import convert_data, create_message, find_site_function
from upix.staging.sites import SiteBuilder
from upix.staging.source import Source
from upix.staging.statements import Site


class CoordinateReader:
    """The coordinates of one trace. Each address is requested once, however often it is run."""

    __slots__ = ("_get_coordinates", "addresses", "coordinates")

    def __init__(self, addresses: AddressTable, get_coordinates: GetCoordinates) -> None:
        self.addresses, self._get_coordinates = addresses, get_coordinates
        #: In the order of the requests.
        self.coordinates: dict[Address, Sequence[float]] = {}

    def read(self, address: Address) -> Sequence[float]:
        if (coordinates := self.coordinates.get(address)) is None:
            coordinates = self.coordinates[address] = self._get_coordinates(address)
            if len(coordinates) != address.size:
                raise ValueError(
                    f"get_coordinates returned {len(coordinates)} coordinates for site "
                    f"{address.name!r}, whose size is {address.size}"
                )
        return coordinates


class DensityRun(ConcreteRun):
    """Stops as soon as the density is zero, so that the model never sees an impossible value."""

    def __init__(
        self,
        distributions: DistributionCache,
        max_decisions: int,
        keeps_values: bool,
        reader: CoordinateReader,
    ) -> None:
        super().__init__(distributions, max_decisions, keeps_values)
        self.log_density = 0.0
        #: If so, `log_density` lacks a term that depends on the whole graph: see `slp.masks`.
        self.has_masked_latent = False
        self._reader = reader

    def sample(self, name: str, distribution: dist.Distribution, observed: Any) -> Any:
        self._register_name(name)
        value = self._try_closed_form(name, distribution, observed)
        if value is None:
            value = self._apply_site_function(create_message(name, distribution, observed))
        return value if observed is None else observed

    def factor(self, name: str, log_weight: Any) -> None:
        self._register_name(name)
        self._add_term(float(as_concrete(log_weight).value.sum(dtype=float)))

    def sample_message(self, message: Any) -> Any:
        is_plain = message["scale"] is None and not message["kwargs"].get("sample_shape")
        if is_plain:
            value = self._try_closed_form(message["name"], message["fn"], message["value"])
            if value is not None:
                return value
        return self._apply_site_function(message)

    def _try_closed_form(self, name: str, distribution: dist.Distribution, data: Any) -> Any:
        if (form := self._find_closed_form(distribution)) is None:
            return None
        if data is not None:
            terms = form.compute_log_likelihood(convert_data(name, distribution, data).value)
            total = terms if type(terms) is float else float(terms.sum())
            if not math.isfinite(total):
                return None
            self.log_density += total
            return data
        key = (name, form.shape, form.size, form.is_discrete, form.is_binary)
        if (address := self._reader.addresses.get(key)) is None:
            create_site = functools.partial(_stage_site, name, distribution, Source.of_caller())
            address = self._reader.addresses[key] = Address(*key, create_site)
        if (result := form.evaluate_latent(self._read(address))) is None:
            return None
        value, log_density = result
        self.log_density += log_density
        can_pin = form.is_discrete and log_density < MAX_UNCERTAIN_LOG_PROBABILITY
        return self._add_latent(name, value, form.is_binary if can_pin else None)

    def _apply_site_function(self, message: Any) -> Concrete:
        name = message["name"]
        function, operands = find_site_function(message)
        arrays, position = [x.value for x in operands], []
        for site in function.latents:
            size = (span := function.space.slices[site.name]).stop - span.start
            key = (name + site.name, site.value.shape, size, site.is_discrete, site.is_binary)
            if (address := self._reader.addresses.get(key)) is None:
                bound = function.bind_site(site, name, arrays)
                address = self._reader.addresses[key] = Address(*key, lambda x=bound: x)  # type: ignore[misc]
            position.append(np.asarray(self._read(address), float))
        coordinates = np.concatenate(position) if position else np.empty(0)
        if not np.isfinite(coordinates).all():
            raise Abort("impossible")
        total, masked_count, *results = function.evaluate_position([*arrays, coordinates])
        self._add_term(float(total))
        self.has_masked_latent |= bool(masked_count)
        is_uncertain = len(function.sites) == 1 and float(total) < MAX_UNCERTAIN_LOG_PROBABILITY
        return self._add_results(message, function, operands, results, is_uncertain)

    def _read(self, address: Address) -> Sequence[float]:
        try:
            return self._reader.read(address)
        except RecursionError:
            raise
        except Exception as error:
            raise Abort("failed", error) from None

    def _add_term(self, log_density: float) -> None:
        if not math.isfinite(log_density):
            raise Abort("impossible")
        self.log_density += log_density


def _stage_site(name: str, distribution: dist.Distribution, source: Source) -> Site:
    with recording():
        (site,) = SiteBuilder(create_message(name, distribution, None), source).statements
    assert isinstance(site, Site)
    return site
