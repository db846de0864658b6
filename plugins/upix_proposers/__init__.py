"""The standard proposers, and a base class that estimates the evidence of unopened SLPs."""

from upix_proposers.edits import Edit
from upix_proposers.enumeration import Enumerate
from upix_proposers.equivalence import Distinct
from upix_proposers.frontier import Frontier
from upix_proposers.mutate import Mutate
from upix_proposers.prior import Prior, PriorSearch
from upix_proposers.suggested import StartAt, Suggest
from upix_proposers.tree import PriorTree

__all__ = [
    "Distinct",
    "Edit",
    "Enumerate",
    "Frontier",
    "Mutate",
    "Prior",
    "PriorSearch",
    "PriorTree",
    "StartAt",
    "Suggest",
]
