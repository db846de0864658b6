"""The prior probabilities of a path's pinned sites, where they need no inference."""

from __future__ import annotations

import math

from upix.api import SLP


def get_fixed_log_probs(slp: SLP) -> dict[str, float]:
    """Return the log probability of each pinned site whose distribution depends on no latent."""
    terms = {site.name: site.log_prob for site in slp.sites if site.role == "pinned"}
    return {name: float(term.value.sum()) for name, term in terms.items() if term.is_constant}


def sum_fixed_log_probs(slp: SLP) -> float:
    return sum(get_fixed_log_probs(slp).values())


def find_impossible_sites(slp: SLP) -> list[str]:
    """Return the discrete sites to which the path assigns a value of probability zero."""
    names = [name for name, log_prob in get_fixed_log_probs(slp).items() if log_prob == -math.inf]
    for fork, outcome in zip(slp.forks, slp.path, strict=True):
        decision = fork.decision
        if decision.site and decision.outcomes is not None and outcome not in decision.outcomes:
            names.append(decision.site.name)
    return names
