"""The statements that staging records: sites, guards and outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import numpyro.distributions as dist

from upix.caching import run_cache
from upix.errors import ModelError
from upix.graph import Node, apply, gaussian_log_density, substitute
from upix.graph.rewriting.log_space import stabilize_logs
from upix.staging.distribution import (
    StagedDistribution,
    build_latent_log_mass,
    compute_checked_log_density,
    compute_log_density,
    find_gaussian_parts,
)
from upix.staging.sentinels import replace_sentinels
from upix.staging.source import Source
from upix.staging.supports import compute_bounds, unwrap

type Role = Literal["latent", "pinned", "observed", "factor"]


@dataclass(frozen=True, slots=True)
class Site:
    """A `sample` or `factor` statement. A latent's `value` is a variable named after it.

    A pinned site is a discrete latent whose value the path determines. A factor has no
    distribution, and its `value` is the log weight.
    """

    name: str
    role: Role
    value: Node
    distribution: StagedDistribution | None
    source: Source
    scale: Node | None = None
    #: The name and size of each plate around the site.
    plates: tuple[tuple[str, int], ...] = ()

    @property
    def is_discrete(self) -> bool:
        """Whether its values are integers."""
        return self.value.dtype.kind == "i"

    @property
    def is_binary(self) -> bool:
        """Whether the distribution is Bernoulli's."""
        return self.is_discrete and bool(self.prior.call(_is_bernoulli).value)

    @property
    def prior(self) -> StagedDistribution:
        """`distribution`, for a site that is not a factor."""
        assert self.distribution, "a factor has no distribution"
        return self.distribution

    @property
    def log_prob(self) -> Node:
        """The site's log density, one entry for each batch element."""
        try:
            return _build_log_prob(self.role, self.distribution, self.value, self.scale)
        except Exception as error:
            raise self.wrap_error("log_prob", error) from error

    def wrap_error(self, method: str, error: Exception) -> ModelError:
        """Return the error to raise when `method` of the site's distribution has raised `error`."""
        reason = str(error).strip().partition("\n")[0]
        return ModelError(
            f"The {method} method of the distribution at site {self.name!r} raised "
            f"{type(error).__name__}: {reason}{self.source}"
        )

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on each element that hold whatever the other latents are."""
        low, high = self.prior.call(compute_bounds)
        return (
            np.broadcast_to(low.value if low.is_constant else -np.inf, self.value.shape),
            np.broadcast_to(high.value if high.is_constant else np.inf, self.value.shape),
        )

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The value, the distribution's parameters, and the scale if there is one."""
        parameters = self.distribution.parameters if self.distribution else ()
        return (self.value, *parameters, *([self.scale] if self.scale else []))

    def given(self, values: dict[Node, Node]) -> Site:
        """Return this site with some variables replaced; `values` is the memo of `substitute`."""
        nodes = substitute(self.nodes, values)
        if tuple(nodes) == self.nodes:
            return self
        scale = nodes.pop() if self.scale else None
        value, *parameters = nodes
        form = self.distribution and StagedDistribution(self.distribution.form, tuple(parameters))
        role = "pinned" if self.role == "latent" and value.is_constant else self.role
        return Site(self.name, role, value, form, self.source, scale, self.plates)


@run_cache(4096)
def _build_log_prob(role: Role, staged: StagedDistribution | None, value: Node, scale: Any) -> Node:
    # A continuous latent is in its support by construction.
    is_inside = role == "latent" and value.dtype.kind == "f"
    if staged and (parts := find_gaussian_parts(staged, value)):
        term = gaussian_log_density(*parts)
    elif staged and role != "observed" and value.dtype.kind == "i":
        term = build_latent_log_mass(staged, value)
    elif staged:
        term = staged.call(compute_log_density if is_inside else compute_checked_log_density, value)
    else:
        term = value
    term = apply(_multiply, term, scale) if scale else term
    is_handwritten = not staged or staged.form.has_user_code
    return replace_sentinels(stabilize_logs(term)) if is_handwritten else term


def _multiply(term: Any, scale: Any) -> Any:
    return term * scale


@dataclass(frozen=True, slots=True)
class Guard:
    """A decision: on this path, the Boolean or integer `condition` equals `outcome`."""

    condition: Node
    outcome: int
    source: Source

    @property
    def holds(self) -> Node:
        """The Boolean scalar that is true where `condition` equals `outcome`."""
        if self.condition.dtype == bool and self.outcome:
            return self.condition
        return apply(_equals_outcome, self.condition, static=(self.outcome,))

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes that the statement reads."""
        return (self.condition,)

    def given(self, values: dict[Node, Node]) -> Guard:
        """Return this guard with some variables replaced, as in `Site.given`."""
        return replace(self, condition=substitute([self.condition], values)[0])


def _equals_outcome(outcome: int, condition: Any) -> Any:
    return ~condition if condition.dtype == bool else condition == outcome


@dataclass(frozen=True, slots=True)
class Output:
    """A `deterministic` or the return value. What is not numeric is kept as text."""

    name: str
    value: Node | str
    source: Source

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes that the statement reads."""
        return () if isinstance(self.value, str) else (self.value,)

    def given(self, values: dict[Node, Node]) -> Output:
        """Return this output with some variables replaced, as in `Site.given`."""
        return replace(self, value=substitute(self.nodes, values)[0]) if self.nodes else self


type Statement = Site | Guard | Output


def _is_bernoulli(distribution: dist.Distribution) -> bool:
    return isinstance(unwrap(distribution), dist.BernoulliProbs | dist.BernoulliLogits)
