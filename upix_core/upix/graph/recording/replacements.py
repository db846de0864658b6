"""Recognizing JAX functions: those with cheaper equivalents, and `one_hot`, to check its labels.

A jitted call is recognized only if its jaxpr equals the one that the JAX function has for arguments
of the same types. Its name plays no part.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upix.graph.node import Node, Op
from upix.graph.primitives.searching import get_search_op
from upix.graph.special import log_beta


def propose_replacements(closed: Any) -> Iterator[tuple[Any, Op | Callable[..., Any]]]:
    """Yield each JAX function that has the signature of `closed`, with its replacement.

    A replacement that is an operation takes the arguments in their common dtype.
    """
    avals = [*closed.in_avals, *closed.out_avals]
    is_real = all(isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "iuf" for aval in avals)
    if not is_real or (len(closed.in_avals), len(closed.out_avals)) != (2, 1):
        return
    first, second, result = avals
    if first.ndim == 1 and (result.shape, result.dtype) == (second.shape, np.int32):
        for side in ("left", "right"):
            yield functools.partial(jnp.searchsorted, side=side), get_search_op(side, False)
    has_lgamma = any(equation.primitive.name == "lgamma" for equation in closed.jaxpr.eqns)
    sizes = zip(first.shape[::-1], second.shape[::-1], strict=False)
    is_broadcastable = all(a == b or 1 in (a, b) for a, b in sizes)
    if has_lgamma and is_broadcastable and all(x.dtype == np.float64 for x in avals):
        yield jax.scipy.special.betaln, log_beta


def check_one_hot_labels(
    closed: Any, inputs: Sequence[Node], is_jaxpr_of: Callable[..., bool]
) -> None:
    """Raise `IndexError` if `closed` is `one_hot` of data numbered from 1 to the class count.

    With a label 0 among them, the label that is out of bounds is a deliberate reference class.
    """
    if len(inputs) != 1 or len(closed.out_avals) != 1 or not inputs[0].is_constant:
        return
    labels, (result,) = inputs[0].value, closed.out_avals
    if labels.dtype.kind not in "iu" or labels.size < 2 or result.shape[:-1] != labels.shape:
        return
    class_count = result.shape[-1]
    encode = functools.partial(jax.nn.one_hot, num_classes=class_count, dtype=result.dtype)
    if labels.min() == 1 and labels.max() == class_count > 1 and is_jaxpr_of(encode, closed):
        raise IndexError(
            f"index {class_count} is out of bounds for one_hot with {class_count} classes. An "
            "index starts at 0, so subtract 1 from numbers that start at 1."
        )
