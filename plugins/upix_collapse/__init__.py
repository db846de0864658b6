"""Integrating continuous latents out of an SLP, or standardizing them given the others."""

from upix_collapse.block import Block
from upix_collapse.collapsing import CollapsedSLP, collapse_latents, restore_latents
from upix_collapse.linearity import find_linear_part

__all__ = ["Block", "CollapsedSLP", "collapse_latents", "find_linear_part", "restore_latents"]
