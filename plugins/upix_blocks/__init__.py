"""Block updates derived from the factor graph, of one block or of many groups in parallel."""

from upix_blocks.blockwise import Blockwise, structured
from upix_blocks.factors import Factors
from upix_blocks.integration import Integrator
from upix_blocks.laplace import convert_to_index
from upix_blocks.local import Local, conditional
from upix_blocks.partition import find_plated, partition

__all__ = [
    "Blockwise",
    "Factors",
    "Integrator",
    "Local",
    "conditional",
    "convert_to_index",
    "find_plated",
    "partition",
    "structured",
]
