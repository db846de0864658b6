"""The option `initial_values`: checking it, and finding the SLP that each entry selects."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from upix.graph import evaluate
from upix.slp.slp import SLP, Registry
from upix.slp.traces import run_with_values
from upix.staging.supports import is_in_support

# Omitted sites are drawn from the prior this many times at most, until a run uses all the values.
_MAX_RUNS = 200


def convert_initial_values(given: Any) -> tuple[dict[str, np.ndarray], ...]:
    """Return one mapping or a sequence of them as dicts of finite float arrays."""
    entries = [given] if isinstance(given, Mapping) else () if given is None else given
    if not isinstance(entries, Sequence) or not all(isinstance(x, Mapping) for x in entries):
        raise TypeError(
            f'initial_values must be a list of dicts of site values, as [{{"k": 3}}], not {given!r}'
        )
    return tuple({name: _convert_value(name, x) for name, x in y.items()} for y in entries)


def _convert_value(name: Any, value: Any) -> np.ndarray:
    try:
        array = np.array(value, float)
    except (TypeError, ValueError):
        array = np.array(np.nan)
    if not isinstance(name, str) or not np.isfinite(array).all():
        raise ValueError(
            f"initial_values must map site names to finite numbers or arrays, not {name!r} to "
            f"{value!r}"
        )
    return array


def find_initial_slp(
    registry: Registry, values: Mapping[str, np.ndarray], rng: np.random.Generator
) -> SLP:
    """Return the SLP of the first run that uses all of `values`, each inside its site's support."""
    names: dict[str, None] = {}
    mismatch = None
    for _ in range(_MAX_RUNS):
        slp, trace = run_with_values(registry, values, rng)
        names |= dict.fromkeys(trace)
        if latest := _describe_mismatch(slp, trace, values):
            mismatch = latest
        elif values.keys() <= trace.keys():
            return slp
    if mismatch:
        raise ValueError(f"initial_values: {mismatch}.")
    if not (unknown := [name for name in values if name not in names]):
        raise ValueError(f"initial_values: none of {_MAX_RUNS} runs reached all of {[*values]}.")
    nearest = difflib.get_close_matches(unknown[0], names, 1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Seen: {', '.join([*names][:20])}."
    raise ValueError(
        f"initial_values: none of {_MAX_RUNS} runs reached a latent site {unknown[0]!r}. {hint} "
        "For a site on a rare path, also give the values that select that path."
    )


def _describe_mismatch(
    slp: SLP, trace: Mapping[str, np.ndarray], values: Mapping[str, np.ndarray]
) -> str | None:
    """Return why the first unsuitable one of `values` does not fit its site in the run `trace`."""
    known = {site.value: trace[site.name][..., None] for site in slp.latents}
    for site in slp.sites:
        if site.role not in ("latent", "pinned") or (value := values.get(site.name)) is None:
            continue
        if value.shape != site.value.shape:
            return f"site {site.name!r} has shape {site.value.shape}, not {value.shape}"
        (is_inside,) = evaluate([site.prior.call(is_in_support, site.value)], known)
        if not (np.array_equal(trace[site.name], value) and is_inside.all()):
            text = np.array2string(value, threshold=8)
            return f"{text} is outside the support of site {site.name!r}"
    return None
