"""The checks of NumPyro's that are relaxed while a model is staged."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpyro
import numpyro.distributions as dist

from upix.graph.recording.oracle import is_running_model


@contextlib.contextmanager
def patch_numpyro() -> Iterator[None]:
    """Apply `_PATCHES`, with effect on the staging thread only."""
    originals = {target: getattr(*target) for target in _PATCHES}
    for target, patch in _PATCHES.items():
        setattr(*target, _create_dispatcher(originals[target], patch))
    try:
        yield
    finally:
        for target, original in originals.items():
            setattr(*target, original)


def _create_dispatcher(original: Any, patch: Callable[..., None]) -> Callable[..., None]:
    def dispatch(*args: Any, **kwargs: Any) -> None:
        (functools.partial(patch, original) if is_running_model() else original)(*args, **kwargs)

    return dispatch


def _defer_validation(original: Any, self: Any, strict: bool = True) -> None:
    """Do nothing: UPIX's own validation knows the site and whether the path is possible.

    Switching NumPyro's validation off would also drop the support from the user's `log_prob` calls.
    """


def _allow_empty_plate(
    original: Any, self: Any, name: str, size: Any, *args: Any, **kwargs: Any
) -> None:
    size = operator.index(size)
    original(self, name, size or 1, *args, **kwargs)
    if not size:
        self.size, self.subsample_size, self._indices = 0, 0, self._indices[:0]


def _allow_sampled_walk_length(
    original: Any, self: Any, scale: Any = 1.0, num_steps: Any = 1, **kwargs: Any
) -> None:
    original(self, scale, operator.index(num_steps), **kwargs)


def _allow_sampled_series_length(
    original: Any, self: Any, num_steps: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, operator.index(num_steps), *args, **kwargs)


#: For each class and method name, its replacement, which takes the original method first.
_PATCHES: dict[tuple[type, str], Callable[..., None]] = {
    (dist.Distribution, "validate_args"): _defer_validation,
    (numpyro.plate, "__init__"): _allow_empty_plate,
    (dist.GaussianRandomWalk, "__init__"): _allow_sampled_walk_length,
    (dist.GaussianStateSpace, "__init__"): _allow_sampled_series_length,
}
