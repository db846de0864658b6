"""Methods built on importance sampling, and the search for the modes that a sample misses."""

from upix_importance.adaptive.funnels import build_funnel_proposals, fit_funnel
from upix_importance.adaptive.groups import build_group_proposal, has_independent_groups
from upix_importance.adaptive.laplace import build_laplace_proposal
from upix_importance.adaptive.method import AdaptiveImportance, Candidate
from upix_importance.budget import is_costly, is_very_costly
from upix_importance.forward import LikelihoodWeighting
from upix_importance.latent.method import (
    LatentGaussian,
    is_conditionally_concave,
    is_large_and_smooth,
    may_miss_dominant_mode,
)
from upix_importance.multimodal.method import (
    Multimodal,
    MultimodalState,
    sample_from_initial_values,
    sample_missed_modes,
)
from upix_importance.prior import Importance
from upix_importance.properties import is_differentiable
from upix_importance.search.multistart import (
    compute_excess_density,
    sample_near_modes,
    search_modes,
)
from upix_importance.search.optimizer import Mode, Optimizer, create_mixture
from upix_importance.search.refutation import find_missed_modes, search_again
from upix_importance.search.scans import has_narrow_peaks, may_oscillate
from upix_importance.search.unimodal import fit_unimodal, is_laplace_applicable
from upix_importance.tempered.method import TemperedImportance, is_expensive_and_small
from upix_importance.truncation import TruncatedPrior, find_loop_inputs

__all__ = [
    "AdaptiveImportance",
    "Candidate",
    "Importance",
    "LatentGaussian",
    "LikelihoodWeighting",
    "Mode",
    "Multimodal",
    "MultimodalState",
    "Optimizer",
    "TemperedImportance",
    "TruncatedPrior",
    "build_funnel_proposals",
    "build_group_proposal",
    "build_laplace_proposal",
    "compute_excess_density",
    "create_mixture",
    "find_loop_inputs",
    "find_missed_modes",
    "fit_funnel",
    "fit_unimodal",
    "has_independent_groups",
    "has_narrow_peaks",
    "is_conditionally_concave",
    "is_costly",
    "is_differentiable",
    "is_expensive_and_small",
    "is_laplace_applicable",
    "is_large_and_smooth",
    "is_very_costly",
    "may_miss_dominant_mode",
    "may_oscillate",
    "sample_from_initial_values",
    "sample_missed_modes",
    "sample_near_modes",
    "search_again",
    "search_modes",
]
