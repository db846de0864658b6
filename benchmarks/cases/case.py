"""A model with its reference answer, and the systems that are timed on it."""

import functools
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import upix
from queries import Query

KINDS = ("infer", "subclass", "peers")
DEFAULT_TOLERANCE = 0.01


class System(NamedTuple):
    """One configuration of UPIX or of a peer."""

    label: str
    #: One of `KINDS`.
    kind: str
    #: As for `measure_cold_start`. The function also gets `seed`, and unless a peer, `max_seconds`.
    function: str
    arguments: tuple[Any, ...]
    uses_peer_environment: bool = False


class Case(NamedTuple):
    #: The problem's size in words, such as "100 points".
    size: str
    systems: Sequence[System]
    #: The value of the systems' `Query`, if known.
    reference: dict[Any, float] | None = None
    tolerance: float = DEFAULT_TOLERANCE

    def compute_error(self, estimate: dict[Any, float]) -> float:
        """Return the largest absolute error in any probability."""
        return float(max(abs(estimate.get(key, 0.0) - x) for key, x in self.reference.items()))


def configure_upix(
    label: str, kind: str, infer: Callable[..., upix.Result], query: Query
) -> System:
    return System(label, kind, "queries:run_upix", (infer, query))


def configure_infer(model: upix.Model, query: Query, **options: Any) -> System:
    names = ", ".join(f'`"{options[key]}"`' for key in ("method", "kernel") if key in options)
    infer = functools.partial(upix.infer, model, **options)
    return configure_upix(names or "`infer`", "infer", infer, query)


def configure_subclass(
    subclass: type[upix.DCC], model: upix.Model, query: Query, label: str = "", **options: Any
) -> System:
    def infer(seed: int, max_seconds: float) -> upix.Result:
        return subclass(model, max_seconds=max_seconds, **options).run(seed)

    return configure_upix(label or f"`{subclass.__name__}`", "subclass", infer, query)


def configure_peer(label: str, function: str, *arguments: Any) -> System:
    """`function` is in the module of `peers` that the first word of `label` names."""
    package = label.split()[0].lower()
    return System(
        label, "peers", f"peers.run_{package}:{function}", arguments, package != "numpyro"
    )


def load_example(name: str) -> SimpleNamespace:
    """Its functions pickle by value, so a new process imports only what they use."""
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    return SimpleNamespace(**runpy.run_path(str(path)))
