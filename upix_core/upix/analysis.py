"""For plugins that exploit the structure of a model: its statements, supports and paths."""

from upix.factors.terms import split_terms
from upix.merging.branches import merge_paths
from upix.merging.masking import mask_unused
from upix.merging.program import MergedProgram
from upix.replay.address import Address
from upix.replay.replayer import Replayer
from upix.results.components import ComponentSet, choose_key
from upix.results.exchangeability import find_exchangeable_latents
from upix.results.outputs import add_outputs
from upix.slp.densities import compute_tempered_gradient
from upix.slp.forward import run_forward
from upix.slp.loops import vectorize_sites
from upix.slp.prior import draw_site
from upix.slp.slp import move_cuts
from upix.slp.space import Cuts
from upix.slp.tree import Fork
from upix.staging.distribution import StagedDistribution
from upix.staging.statements import Guard, Output
from upix.staging.supports import compute_bounds, is_in_support, unwrap

__all__ = [
    "Address",
    "ComponentSet",
    "Cuts",
    "Fork",
    "Guard",
    "MergedProgram",
    "Output",
    "Replayer",
    "StagedDistribution",
    "add_outputs",
    "choose_key",
    "compute_bounds",
    "compute_tempered_gradient",
    "draw_site",
    "find_exchangeable_latents",
    "is_in_support",
    "mask_unused",
    "merge_paths",
    "move_cuts",
    "run_forward",
    "split_terms",
    "unwrap",
    "vectorize_sites",
]
