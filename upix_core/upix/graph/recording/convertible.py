"""Python's conversions of a tracer, such as `bool`, `int` and `np.asarray`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


class ConvertibleTracer(jax.core.Tracer):
    """A tracer whose conversions get their values from `_decide` and `_reveal`."""

    __slots__ = ()

    def _decide(self) -> int:
        """Return the value of this Boolean or integer scalar."""
        raise NotImplementedError

    def _reveal(self, use: str) -> np.ndarray:
        """Return the value of this array, for `use` "float" or "numpy"."""
        raise NotImplementedError

    @property
    def _is_integer_scalar(self) -> bool:
        return not self.shape and self.dtype.kind in "iub"

    def __bool__(self) -> bool:
        truth: Any = self if self.dtype == bool else self != 0
        return bool(truth._decide())

    def __int__(self) -> int:
        integer: Any = self if self.dtype.kind in "iub" else self.astype(int)
        return integer._decide()

    def __index__(self) -> int:
        if not self._is_integer_scalar:
            raise TypeError("only an integer scalar can be an index or a size; try int(...)")
        return self._decide()

    def __float__(self) -> float:
        return float(self._decide() if self._is_integer_scalar else self._reveal("float").item())

    def __floor__(self) -> int:
        return int(jnp.floor(self))

    def __ceil__(self) -> int:
        return int(jnp.ceil(self))

    def __trunc__(self) -> int:
        return int(self)

    def item(self, *index: int) -> Any:
        element = (self.ravel() if len(index) == 1 else self)[index] if index else self
        return {"b": bool, "f": float}.get(self.dtype.kind, int)(element)

    def tolist(self) -> Any:
        return [part.tolist() for part in self] if self.shape else self.item()

    def __array__(
        self, dtype: Any = None, context: Any = None, copy: bool | None = None
    ) -> np.ndarray:
        return np.array(self._reveal("numpy"), dtype)
