"""The names for the subclass style: `from upix.core import *`."""

from typing import TypeVar

import numpyro.distributions as dist

from upix.dcc.loop import DCC
from upix.modelling import deterministic, factor, model, plate, sample
from upix.slp.slp import SLP
from upix.slp.traces import sample_from_prior, slp_from_decision_representative
from upix.staging.model import Model

#: For a subclass that writes `MCMCDCC[T]`; the parameter is optional.
T = TypeVar("T")

__all__ = [
    "DCC",
    "SLP",
    "Model",
    "T",
    "deterministic",
    "dist",
    "factor",
    "model",
    "plate",
    "sample",
    "sample_from_prior",
    "slp_from_decision_representative",
]
