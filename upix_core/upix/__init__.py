"""UPIX: probabilistic programming for models whose structure is random."""

from upix.startup import pause_garbage_collector

with pause_garbage_collector():
    import numpyro.distributions as dist

    from upix.dcc.halving import Halving
    from upix.dcc.loop import DCC
    from upix.dcc.running import Interrupted
    from upix.errors import (
        CheckpointError,
        ConvergenceWarning,
        ModelError,
        PluginError,
        ReweightingError,
    )
    from upix.factors.rendering import render
    from upix.inference import infer
    from upix.modelling import deterministic, factor, model, plate, sample
    from upix.plugins.hooks import hookimpl
    from upix.results.catalogue import Catalogue
    from upix.results.plots import plot_histogram_by_slp
    from upix.results.prediction import Prediction
    from upix.results.record import SLPResult
    from upix.results.result import Result, load
    from upix.results.runs import Runs
    from upix.results.simulation import simulate
    from upix.slp.slp import SLP
    from upix.staging.external import call_external
    from upix.staging.model import Model

__all__ = [
    "DCC",
    "SLP",
    "Catalogue",
    "CheckpointError",
    "ConvergenceWarning",
    "Halving",
    "Interrupted",
    "Model",
    "ModelError",
    "PluginError",
    "Prediction",
    "Result",
    "ReweightingError",
    "Runs",
    "SLPResult",
    "call_external",
    "deterministic",
    "dist",
    "factor",
    "hookimpl",
    "infer",
    "load",
    "model",
    "plate",
    "plot_histogram_by_slp",
    "render",
    "sample",
    "simulate",
]
