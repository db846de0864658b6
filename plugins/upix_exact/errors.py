"""The errors raised when an SLP cannot be enumerated."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, log, log2

from upix.api import Site, Unsuitable


class NotEnumerable(Unsuitable):
    """`sites` prevent exact inference. An approximate method may still apply."""

    def __init__(self, message: str, sites: Sequence[str] = (), log_ratio: float = inf) -> None:
        super().__init__(message)
        self.sites = tuple(sites)
        #: The log of the ratio of the required size to its limit.
        self.log_ratio = log_ratio


def make_site_error(site: Site, reason: str) -> NotEnumerable:
    return NotEnumerable(
        f'Method "exact" cannot enumerate site {site.name!r}, which {reason}. '
        f'Use method="auto", which is exact wherever it can be.{site.source}',
        [site.name],
    )


def make_size_error(sites: Sequence[Site], needed: float, limit: float, unit: str) -> NotEnumerable:
    names = list(dict.fromkeys(site.name for site in sites))
    listed = ", ".join(map(repr, names[:5])) + f" and {len(names) - 5} more" * (len(names) > 5)
    return NotEnumerable(
        f'Method "exact" needs at least 2^{log2(needed):.1f} {unit} to sum over {listed}, '
        f'and its limit is 2^{log2(limit):.1f}. Use method="auto", which samples where '
        f"enumeration does not fit.{sites[0].source}",
        names,
        log(needed) - log(limit),
    )
