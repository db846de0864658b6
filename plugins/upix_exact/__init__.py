"""Exact inference for discrete SLPs, and marginalization of the discrete sites of mixed ones."""

from upix_exact.counts import TruncatedCounts, list_unbounded_counts
from upix_exact.errors import NotEnumerable
from upix_exact.marginalization import SummedOut, drawn_back, summed_out
from upix_exact.method import Exact, ExactDCC

__all__ = [
    "Exact",
    "ExactDCC",
    "NotEnumerable",
    "SummedOut",
    "TruncatedCounts",
    "drawn_back",
    "list_unbounded_counts",
    "summed_out",
]
