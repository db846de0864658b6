"""Numerical building blocks of the inference algorithms. Nothing here knows about models.

A function that takes `Array`s runs on NumPy arrays and inside `jax.jit`; the others need NumPy.
"""

from upix.api import estimate_pareto_k, fit_generalized_pareto
from upix_numerics.adaptation import adapt_log_step
from upix_numerics.chunking import split_rows
from upix_numerics.colouring import colour_graph, colour_greedily
from upix_numerics.constants import (
    LOW_DIMENSION,
    MAX_COVERED_LOG_WEIGHT,
    MAX_DENSE_DIMENSION,
    MAX_LOG_OVERESTIMATE,
    NEGLIGIBLE_LOG_RATIO,
)
from upix_numerics.laplace import (
    LaplaceStep,
    compute_monomials,
    create_stencil,
    fit_by_newton,
    fit_from_gradients,
    fit_from_stencil,
    fit_from_values,
)
from upix_numerics.mixing import compute_decorrelation, compute_elite_replacement
from upix_numerics.mixture import StudentMixture, create_defensive_mixture, dequantize
from upix_numerics.optimization import maximize_by_coordinates, maximize_by_lbfgs
from upix_numerics.preconditioner import (
    Preconditioner,
    estimate_cholesky_factor,
    estimate_location_and_scale,
    triangularize,
)
from upix_numerics.resampling import RESAMPLING_SCHEMES, compute_ess, solve_ess_increment
from upix_numerics.tabulation import DensityTable
from upix_numerics.validation import mask_invalid, validate_counts
from upix_numerics.whitening import BandedForm, LowRankForm

__all__ = [
    "LOW_DIMENSION",
    "MAX_COVERED_LOG_WEIGHT",
    "MAX_DENSE_DIMENSION",
    "MAX_LOG_OVERESTIMATE",
    "NEGLIGIBLE_LOG_RATIO",
    "RESAMPLING_SCHEMES",
    "BandedForm",
    "DensityTable",
    "LaplaceStep",
    "LowRankForm",
    "Preconditioner",
    "StudentMixture",
    "adapt_log_step",
    "colour_graph",
    "colour_greedily",
    "compute_decorrelation",
    "compute_elite_replacement",
    "compute_ess",
    "compute_monomials",
    "create_defensive_mixture",
    "create_stencil",
    "dequantize",
    "estimate_cholesky_factor",
    "estimate_location_and_scale",
    "estimate_pareto_k",
    "fit_by_newton",
    "fit_from_gradients",
    "fit_from_stencil",
    "fit_from_values",
    "fit_generalized_pareto",
    "mask_invalid",
    "maximize_by_coordinates",
    "maximize_by_lbfgs",
    "solve_ess_increment",
    "split_rows",
    "triangularize",
    "validate_counts",
]
