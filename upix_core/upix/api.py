"""The interface of plugins: the protocols, their data, and the means to evaluate an SLP."""

from upix.caching import run_cache
from upix.devices.placement import batch_bytes, on_accelerator, place_on_host
from upix.factors.dependence import Dependence
from upix.factors.graph import FactorGraph
from upix.graph.xla import compiled, compiled_blocks
from upix.parallel.pool import Job, Pool, Worker, WorkerLost, check_count
from upix.parallel.remote import run_remotely, serve_task
from upix.pareto import estimate_pareto_k, fit_generalized_pareto
from upix.plugins.loop_protocols import (
    Combiner,
    Effort,
    Executor,
    Proposer,
    Refuter,
    Search,
    Session,
)
from upix.plugins.protocols import (
    Capabilities,
    Estimate,
    Estimator,
    Evidence,
    Info,
    Kernel,
    Method,
    Posterior,
    Register,
    Request,
    Route,
    Unsuitable,
)
from upix.plugins.registry import get_plugin_registry
from upix.plugins.standings import Entry, Remainder, Standings
from upix.plugins.task import Outcome, Task
from upix.plugins.trace_protocols import Delegator, Handover, StartingPoint, TraceSampler
from upix.sampling.backend import Backend, HostBackend, TracedBackend, split_mix
from upix.sampling.draws import MAX_STORED, Draws
from upix.sampling.driver import Driver, LoopState, Usage, fetch
from upix.sampling.meter import Meter
from upix.sampling.target import Array, Particles, Target
from upix.seeds import create_generator
from upix.shared_context import SharedContext
from upix.slp.pointwise import pointwise_log_likelihood
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP, Registry
from upix.slp.space import Space, Values
from upix.slp.trace_group import TraceGroup, Traces
from upix.slp.traces import run_with_values
from upix.slp.tree import Path
from upix.slp.validation import validate_slp
from upix.staging.statements import Site
from upix.weights import (
    compute_log_mean,
    get_namespace,
    invert_cdf,
    log_sum,
    normalised,
    resample_systematic,
)

# In the order of the reference page.
__all__ = [  # noqa: RUF022
    # SLPs
    "SLP",
    "Path",
    "Registry",
    "Site",
    "Space",
    "Values",
    "draw_prior",
    "run_with_values",
    "validate_slp",
    "pointwise_log_likelihood",
    "FactorGraph",
    "Dependence",
    # Registration
    "Register",
    "get_plugin_registry",
    # Methods
    "Method",
    "Request",
    "Estimate",
    "Draws",
    "MAX_STORED",
    "Meter",
    "Route",
    "Unsuitable",
    # Kernels
    "Kernel",
    "Capabilities",
    "Info",
    "Target",
    "Particles",
    "Array",
    "Backend",
    "HostBackend",
    "TracedBackend",
    "Driver",
    "LoopState",
    "Usage",
    "fetch",
    # Estimators
    "Estimator",
    "Posterior",
    "Evidence",
    # Proposers and combiners
    "Proposer",
    "Search",
    "Refuter",
    "Remainder",
    "Combiner",
    "Effort",
    "Standings",
    "Entry",
    # Trace samplers
    "TraceSampler",
    "Delegator",
    "Handover",
    "StartingPoint",
    "Traces",
    "TraceGroup",
    # Executors
    "Executor",
    "Session",
    "Task",
    "Outcome",
    "Pool",
    "Worker",
    "WorkerLost",
    "Job",
    "run_remotely",
    "serve_task",
    "check_count",
    "SharedContext",
    # Devices and caches
    "compiled",
    "compiled_blocks",
    "on_accelerator",
    "place_on_host",
    "batch_bytes",
    "run_cache",
    # Weights and random numbers
    "log_sum",
    "compute_log_mean",
    "normalised",
    "resample_systematic",
    "invert_cdf",
    "estimate_pareto_k",
    "fit_generalized_pareto",
    "get_namespace",
    "create_generator",
    "split_mix",
]
