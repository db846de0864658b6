"""What a run must have in common with the one that wrote its checkpoint, besides the density."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from upix.digest import digest
from upix.staging.model import Model
from upix.versions import get_versions


def describe_run(
    model: Model, settings: Any, strategies: Mapping[str, Any], entropy: tuple[int, ...]
) -> dict[str, Any]:
    """The digests of plain data are part of the file format."""
    identity: dict[str, Any] = {
        "model": digest(getattr(model.function, "__name__", None)),
        "data": digest((model.args, model.kwargs)),
        "seed": digest(entropy),
        "dtype": digest(settings.dtype),
        "initial_values": digest(settings.initial_values),
    }
    for kind in ("method", "kernel", "estimator", "proposer"):
        identity[kind] = {"digest": digest(strategies.get(kind))}
        if isinstance(choice := getattr(settings, kind), str | None):
            identity[kind]["name"] = choice
    return identity | {"release": get_versions()}


def find_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    def differs(old: Any, new: Any) -> bool:
        if isinstance(new, str):
            return old != new
        if "name" in old and "name" in new:
            return old["name"] != new["name"]
        # The digest of a strategy covers the names of its class and fields.
        return stored.get("release") == current["release"] and old["digest"] != new["digest"]

    names = [name for name in current if name in stored and name != "release"]
    return [name for name in names if differs(stored[name], current[name])]
