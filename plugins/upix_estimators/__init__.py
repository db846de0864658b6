"""The standard estimators of Z, and the tools that they are made of."""

from upix_estimators.bridge import (
    Bridge,
    BridgeEstimate,
    combine_draws,
    compute_bridge,
    compute_log_weights,
    get_initial_cap,
)
from upix_estimators.estimates import (
    IMPOSSIBLE,
    create_estimate,
    get_trivial_draws,
    get_trivial_estimate,
    prefer_estimate,
    validate_posterior,
    validate_prior,
)
from upix_estimators.groups import (
    average_evidences,
    equalize_group_weights,
    estimate_ess,
    flatten_chains,
    is_significantly_higher,
    merge_samples,
    pool_evidence,
    select_particles,
)
from upix_estimators.importance import FittedImportance, PriorSampling, fit_mixture
from upix_estimators.proposals import (
    MixtureProposal,
    PriorProposal,
    Proposal,
    draw_prior_positions,
    extend_sample,
)
from upix_estimators.weighted import POSITION, WeightedSample

__all__ = [
    "IMPOSSIBLE",
    "POSITION",
    "Bridge",
    "BridgeEstimate",
    "FittedImportance",
    "MixtureProposal",
    "PriorProposal",
    "PriorSampling",
    "Proposal",
    "WeightedSample",
    "average_evidences",
    "combine_draws",
    "compute_bridge",
    "compute_log_weights",
    "create_estimate",
    "draw_prior_positions",
    "equalize_group_weights",
    "estimate_ess",
    "extend_sample",
    "fit_mixture",
    "flatten_chains",
    "get_initial_cap",
    "get_trivial_draws",
    "get_trivial_estimate",
    "is_significantly_higher",
    "merge_samples",
    "pool_evidence",
    "prefer_estimate",
    "select_particles",
    "validate_posterior",
    "validate_prior",
]
