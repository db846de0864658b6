"""The hooks. Most register strategies under names. Their order never matters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pluggy

from upix.plugins.protocols import Estimate, Evidence, Register
from upix.slp.slp import SLP
from upix.slp.tree import Path
from upix.staging.model import Model

hookspec = pluggy.HookspecMarker("upix")
hookimpl = pluggy.HookimplMarker("upix")


@hookspec
def upix_register_methods(register: Register) -> None:
    """Call `register(name, factory)` for each `Method`."""


@hookspec
def upix_register_routes(register: Register) -> None:
    """Call `register(name, factory)` for each `Route` of method "auto"."""


@hookspec
def upix_register_kernels(register: Register) -> None:
    """Call `register(name, factory)` for each `Kernel`."""


@hookspec
def upix_register_estimators(register: Register) -> None:
    """Call `register(name, factory)` for each `Estimator`."""


@hookspec
def upix_register_proposers(register: Register) -> None:
    """Call `register(name, factory)` for each `Proposer`."""


@hookspec
def upix_register_combiners(register: Register) -> None:
    """Call `register(name, factory)` for each `Combiner`."""


@hookspec
def upix_register_executors(register: Register) -> None:
    """Call `register(name, factory)` for each `Executor`."""


@hookspec(firstresult=True)
def upix_estimate_predictive_density(
    result: Any, fitted: Model, new: Model, is_fresh: Callable[[str], bool], seed: int
) -> Evidence | str | None:
    """Estimate log p(data of `new` | data of `fitted`) where averaging over `result` has failed.

    The models share their latents by name, except those for which `is_fresh`. Return a string that
    says why, if there is no estimate.
    """


@hookspec(firstresult=True)
def upix_read_format_1_state(slp: SLP, state: Any, estimate: Estimate) -> Any:
    """Read a state from a format 1 checkpoint. Return None if it is another plugin's.

    Otherwise return the `Estimate`, the `Draws`, and either None or a pair of recomputed and stored
    log densities, which must be equal.
    """


@hookspec
def upix_link_format_1_estimates(
    states: Mapping[Path, Any], estimates: Mapping[Path, Estimate]
) -> Any:
    """Return estimates by path that follow from several SLPs' states in a format 1 checkpoint."""
