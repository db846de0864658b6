"""The identity of a latent site across runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import jax
import numpy as np

from upix.caching import run_cache
from upix.graph import variable
from upix.slp.prior import draw_prior
from upix.slp.space import Space
from upix.staging.statements import Site


@dataclass(frozen=True, eq=False)
class Address:
    """A latent site. A `Replayer` has one for each combination of fields, compared by identity."""

    name: str
    #: The shape of the site's value.
    shape: tuple[int, ...]
    #: The number of unconstrained coordinates. A discrete element is one that holds its value.
    size: int
    is_discrete: bool
    #: Whether it is a Bernoulli site. Other bounds may differ between the paths that share it.
    is_binary: bool
    _create_site: Callable[[], Site] = field(repr=False)

    @cached_property
    def site(self) -> Site:
        """The site as it was first met, with constants as the parameters of its distribution."""
        return self._create_site()

    def draw_prior(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return coordinates of shape (`count`, `size`), drawn from the distribution of `site`."""
        site = self.site
        # This may be called during a run, whose trace is then the current one.
        with jax.enable_x64(True), jax.core.eval_context(), np.errstate(all="ignore"):
            values = draw_prior([site], count, rng)[site.name]
            if self.is_discrete:
                return values.reshape(count, self.size).astype(float)
            # Sites that differ only in name share one program.
            value = variable("value", self.shape, np.float64)
            unnamed = Site("value", "latent", value, site.prior, site.source)
            return _get_space(unnamed).unconstrain({"value": values})


@run_cache(1024)
def _get_space(site: Site) -> Space:
    return Space([site])


#: Returns the `size` coordinates of an address in one trace.
type GetCoordinates = Callable[[Address], Sequence[float]]
#: Addresses by their name, shape, size, `is_discrete` and `is_binary`.
type AddressTable = dict[tuple[str, tuple[int, ...], int, bool, bool], Address]
