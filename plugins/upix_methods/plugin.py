"""The entry point."""

from collections.abc import Callable, Mapping
from typing import Any

from upix import Model, Result, hookimpl
from upix.api import SLP, Estimate, Evidence, Path, Register


@hookimpl
def upix_register_methods(register: Register) -> None:
    register("anneal", "upix_methods:Anneal")


@hookimpl
def upix_register_estimators(register: Register) -> None:
    register("anneal", "upix_methods:AnnealedEvidence")


@hookimpl
def upix_estimate_predictive_density(
    result: Result, fitted: Model, new: Model, is_fresh: Callable[[str], bool], seed: int
) -> Evidence | str:
    from upix_methods.prediction import estimate_predictive_density

    return estimate_predictive_density(result, fitted, new, is_fresh, seed)


@hookimpl
def upix_read_format_1_state(slp: SLP, state: Any, estimate: Estimate) -> Any:
    from upix_methods.format_1 import read_estimate, read_state

    converted = read_state(slp, state)
    return converted and (read_estimate(state, estimate), *converted)


@hookimpl
def upix_link_format_1_estimates(
    states: Mapping[Path, Any], estimates: Mapping[Path, Estimate]
) -> dict[Path, Estimate]:
    from upix_methods.format_1_jumps import link_estimates

    return link_estimates(states, estimates)
