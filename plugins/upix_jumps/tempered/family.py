"""What the sampler needs of a way to evaluate traces."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from upix.analysis import unwrap
from upix.api import (
    SLP,
    Meter,
    Site,
    TraceGroup,
    create_generator,
    draw_prior,
    place_on_host,
    run_cache,
    validate_slp,
)
from upix.graph import Program, ancestors, record
from upix_jumps.tempered.kernel import Density
from upix_jumps.tempered.layout import Field, Key, Layout
from upix_jumps.tempered.reference import Reference

PRIOR_DRAW_COUNT = 256
# In evaluations of the density.
_GRADIENT_COST = 2.5


def summarize_prior(site: Site) -> int:
    """Return a checksum of what sets the location and scale of a prior, but not its shape."""
    nodes = ancestors(site.prior.parameters)
    ranges = {
        (x.value.min().item(), x.value.max().item()) for x in nodes if x.is_constant and x.size
    }
    names = {str(x.name) for x in nodes if x.name is not None}
    kind = type(unwrap(site.prior.build())).__name__
    return zlib.crc32(repr((kind, sorted(ranges), sorted(names))).encode())


@run_cache(1024)
def validate_once(slp: SLP) -> None:
    """A density is zero also where the model is invalid, which must be an error."""
    validate_slp(slp, draw_prior(slp.latents, PRIOR_DRAW_COUNT, create_generator(slp.digest)))


@run_cache(256)
def differentiate_program(program: Program, term_count: int) -> Program | None:
    """Return the gradient of the sum of the first outputs in the first input, if JAX has one.

    The other outputs follow it.
    """

    def compute_total(*arguments: Any) -> Any:
        outputs = program.trace(*arguments)
        return sum(outputs[:term_count]), outputs[term_count:]

    try:
        gradient, others = record(jax.grad(compute_total, has_aux=True), *program.inputs)
    except (ValueError, NotImplementedError):
        return None
    return Program(program.inputs, [gradient, *others])


class NeedsReplay(Exception):
    """The family does not suit the model after all, so the chains start again by replay."""


class Traceable(NamedTuple):
    """A `Density` in JAX. Those with equal `key` are the same function."""

    density: Density
    key: Hashable
    #: Nominal nanoseconds to compile it, and to evaluate one row: compiled for a CPU, interpreted,
    #: and compiled for the present device.
    compile_cost: float
    row_cost: float
    host_row_cost: float
    device_row_cost: float

    @staticmethod
    def of(density: Density, key: Hashable, programs: Sequence[Program]) -> Traceable | None:
        """Return `density`, which runs one of `programs` on each row, if they can be compiled."""
        # Compiled, a callback would get one row at a time, and no deadline could stop it.
        has_callback = any(
            x.kind == "pure_callback" for p in programs for x in ancestors(p.outputs)
        )
        if has_callback or not all(map(Meter.may_compile, programs)):
            return None

        def estimate_row_cost(is_compiled: bool) -> float:
            costs = [x.cost(1024, is_compiled) - x.cost(0, is_compiled) for x in programs]
            return float(np.median(costs)) / 1024

        with place_on_host():
            cpu_row_cost = estimate_row_cost(True)
        row_costs = cpu_row_cost, estimate_row_cost(False), estimate_row_cost(True)
        return Traceable(density, key, sum(x.compile_cost for x in programs), *row_costs)

    def add_gradients(self, count: float) -> Traceable:
        """Return the costs with `count` gradients for each evaluation."""
        factor = 1 + _GRADIENT_COST * count
        costs = (1 + _GRADIENT_COST) * self.compile_cost, *(factor * x for x in self[3:])
        return Traceable(self.density, self.key, *costs)


class Family:
    """Evaluates the rows of one layout on the host. A subclass is one way to do so."""

    #: The chains of a pilot run.
    pilot_count = 32

    def __init__(self, layout: Layout, meter: Meter, rng: np.random.Generator) -> None:
        self.layout, self.meter, self.rng = layout, meter, rng
        #: The fields that evaluations have needed and the layout lacks, or has with other priors.
        self.missing_fields: dict[Key, Field] = {}

    def evaluate(
        self, values: np.ndarray, is_needed: np.ndarray, is_extendable: Any = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """An `Evaluate`. It requests the missing fields of the rows `is_extendable`, or of more."""
        raise NotImplementedError

    @property
    def is_differentiable(self) -> bool:
        return False

    def differentiate(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A `Differentiate`, if `is_differentiable`."""
        raise NotImplementedError

    def get_field(self, key: Key) -> Field | None:
        index = self.layout.field_indexes.get(key)
        return self.missing_fields.get(key) or (
            None if index is None else self.layout.fields[index]
        )

    def request_field(self, field: Field) -> None:
        """Add `field` to `missing_fields`, merged with any that has its key."""
        if not (known := self.get_field(field.key)):
            self.missing_fields[field.key] = field
        elif field.sources[0] not in known.sources:
            self.missing_fields[field.key] = known.merge(field, self.rng)

    def set_reference(self, reference: Reference) -> None:
        """Expect only values that `reference` allows from now on."""

    def trace(self) -> Traceable | None:
        """Return the density in JAX, if that is possible."""
        return None

    def group_traces(self, values: np.ndarray) -> Sequence[TraceGroup]:
        """Return the traces in the rows `values`, as the user sees them."""
        raise NotImplementedError

    def find_slp(self, values: np.ndarray) -> SLP | None:
        """Return the SLP of one row, if `evaluate` does not validate the SLPs that it meets."""
        return None

    def verify(self, values: np.ndarray) -> bool:
        """Return whether the model, run plainly, has the same density at these rows."""
        return True
