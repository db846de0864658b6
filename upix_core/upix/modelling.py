"""The primitives that models are written with. They are NumPyro's, so the two can be mixed."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import _PYRO_STACK, Messenger

from upix.errors import ModelError
from upix.graph.recording.oracle import call_between_recordings
from upix.staging.model import Model
from upix.staging.source import Source


class DirectHandler(Messenger):
    """A handler that `sample` and `factor` call without a message, if it is the only one."""

    def __init__(self) -> None:
        super().__init__()
        self.thread_id = threading.get_ident()

    def sample(self, name: str, distribution: Distribution, observed: Any) -> Any:
        return numpyro.sample(name, distribution, obs=observed)

    def factor(self, name: str, log_weight: Any) -> None:
        numpyro.factor(name, log_weight)


def model[**Parameters](function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Mark a function as a model. Calling it with data then gives a `Model` for `infer`.

    Called from inside another model, it runs as a part of that model.

        @model
        def coin(flips):
            p = 0.5 if sample("fair", dist.Bernoulli(0.5)) else sample("p", dist.Beta(1, 1))
            sample("flips", dist.Bernoulli(p), observed=flips)
    """

    @functools.wraps(function)
    def bind(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        return function(*args, **kwargs) if _is_inside_model() else Model(function, args, kwargs)

    return bind


def sample(name: str, distribution: Distribution, observed: Any = None, **options: Any) -> Any:
    """Declare a latent, or with `observed` an observation. Each `name` occurs once in a run.

    Further options, `obs` among them, are those of `numpyro.sample`.
    """
    if (
        not options
        and (handler := _get_direct_handler())
        and isinstance(distribution, Distribution)
    ):
        return handler.sample(name, distribution, observed)
    _require_model("sample", name)
    if not isinstance(distribution, Distribution):
        raise ModelError(
            f"Site {name!r} needs a distribution such as dist.Normal(0, 1), "
            f"not {distribution!r}.{Source.of_caller()}"
        )
    if observed is not None:
        options = dict(**options, obs=observed)
    return numpyro.sample(name, distribution, **options)


def factor(name: str, log_weight: Any) -> None:
    """Add `log_weight`, summed over its elements, to the log likelihood."""
    _require_model("factor", name)
    (_get_direct_handler() or numpyro).factor(name, log_weight)


def deterministic(name: str, value: Any) -> Any:
    """Keep `value` in the result under `name`, and return it."""
    _require_model("deterministic", name)
    return numpyro.deterministic(name, value)


def plate(name: str, size: Any, dim: int | None = None) -> numpyro.plate:
    """Return a context in which each site is `size` independent ones. `size` may be sampled."""
    _require_model("plate", name)
    return numpyro.plate(name, operator.index(size), dim=dim)


def _get_direct_handler() -> DirectHandler | None:
    match _PYRO_STACK[:2]:
        case [DirectHandler() as handler] if handler.thread_id == threading.get_ident():
            return handler
    return None


def _is_inside_model() -> bool:
    # NumPyro's handler stack is global, and holds another thread's handlers while that records.
    return call_between_recordings(lambda: bool(_PYRO_STACK))


def _require_model(primitive: str, name: str) -> None:
    if not _is_inside_model():
        raise ModelError(
            f"{primitive}({name!r}) was called outside a model. Put @upix.model on the function, "
            f"and pass the result of calling it to upix.infer.{Source.of_caller()}"
        )
