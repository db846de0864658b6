"""Calls of an external function as picklable units of work: counted, and checked for errors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from upix.errors import ModelError
from upix.graph.external.counting import count_calls
from upix.timing import check_deadline


class Sampled:
    """The class itself stands for a sampled value among the leaves of a function's arguments."""


@dataclass(frozen=True, eq=False)
class BoundFunction:
    """A user's function with its fixed arguments. `ExternalFunction` describes the fields."""

    function: Callable[..., Any]
    tree: Any
    leaves: Sequence[Any]
    shape: tuple[int, ...]
    is_batched: bool
    source: str

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def call(self, arrays: Sequence[np.ndarray], batch_size: int | None) -> np.ndarray:
        check_deadline()
        count_calls(batch_size or 1)
        try:
            # The function may write to its arguments, and to its result later on.
            result = np.array(self.function(*self._create_arguments([x.copy() for x in arrays])))
        except Exception as error:
            raise self._create_error(f"raised {type(error).__name__}: {error}", arrays) from error
        expected = self.shape if batch_size is None else (batch_size, *self.shape)
        if result.dtype.kind not in "biuf":
            raise self._create_error(f"must return real numbers, not {result!r:.80}", arrays)
        if result.shape != expected:
            reason = f"returned shape {result.shape}, where `shape` and `batched` give {expected}"
            raise self._create_error(reason, arrays)
        if (is_nan := np.isnan(result)).any():
            first = np.argwhere(is_nan)[0][:1] if batch_size else ...
            reason = "returned NaN. For a likelihood of zero, return -inf to `factor`"
            raise self._create_error(reason, [x[first] for x in arrays])
        return result

    def format_call(self, arrays: Sequence[np.ndarray]) -> str:
        with np.printoptions(precision=17, threshold=50, linewidth=10_000):
            return f"{self.name}({', '.join(map(repr, self._create_arguments(arrays)))})"

    def _create_arguments(self, arrays: Sequence[np.ndarray]) -> Any:
        sampled = iter(arrays)
        return self.tree.unflatten([next(sampled) if x is Sampled else x for x in self.leaves])

    def _create_error(self, reason: str, arrays: Sequence[np.ndarray]) -> ModelError:
        call = self.format_call(arrays) + self.source
        return ModelError(f"The external function {self.name} {reason}. The call was {call}")


@dataclass(frozen=True)
class CallBatch:
    """`size` points, one in each row of `arrays`. Calling it returns a result for each."""

    function: BoundFunction
    arrays: Sequence[np.ndarray]
    size: int

    def __call__(self) -> list[np.ndarray]:
        with jax.core.eval_context():
            if self.function.is_batched:
                return list(self.function.call(self.arrays, self.size))
            points = ([x[index] for x in self.arrays] for index in range(self.size))
            return [self.function.call(point, None) for point in points]

    def slice_rows(self, start: int, stop: int) -> CallBatch:
        stop = min(stop, self.size)
        return CallBatch(self.function, [x[start:stop] for x in self.arrays], stop - start)


class CallDispatcher(Protocol):
    """Decides where the calls of a run are made."""

    #: Set by `call_external`. From then on, tasks stay in the process that holds the memo.
    has_external_function: bool

    def evaluate(self, batch: CallBatch) -> list[np.ndarray]:
        """Return `batch()`."""


current_dispatcher: ContextVar[CallDispatcher | None] = ContextVar("dispatcher", default=None)
