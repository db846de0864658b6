"""Indexing operations whose index may be out of bounds, which JAX clamps or drops silently."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.lax import GatherScatterMode

#: The primitives that the graph keeps as one node, with jaxprs among their parameters.
HIGHER_ORDER_PRIMITIVES = ("scan", "while", "cond", "remat2")
#: The functions through which `array[index]` enters JAX, for a concrete array and for a tracer.
SUBSCRIPT_FUNCTIONS = ("__getitem__", "_getitem")
_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep


def is_indexing(name: str) -> bool:
    """Return whether the primitive called `name` reads or writes at computed indexes."""
    return name in ("gather", "dynamic_slice") or name.startswith("scatter")


def gather_rows(table: Any, index: Any) -> Any:
    """Return `table[index]`, with `index` clamped to its bounds and not wrapped if negative."""
    row_axes = tuple(range(index.ndim, index.ndim + table.ndim - 1))
    numbers = jax.lax.GatherDimensionNumbers(row_axes, (0,), (0,))
    starts = jax.lax.expand_dims(index, [index.ndim])
    return jax.lax.gather(table, starts, numbers, (1, *table.shape[1:]), mode="clip")


def is_subscript(traceback: Any) -> bool:
    """Return whether the JAX call that an equation's `traceback` records is `array[index]`.

    The equation's parameters do not tell: under `vmap` they equal those of `mode="clip"`.
    """
    codes = traceback.raw_frames()[0] if traceback else ()
    jax_codes = itertools.takewhile(lambda code: code.co_filename.startswith(_JAX_DIRECTORY), codes)
    return any(code.co_name in SUBSCRIPT_FUNCTIONS for code in list(jax_codes)[-2:])


def lacks_mode(tracer_module: str) -> bool:
    """Return whether the code that is indexing an array left the out-of-bounds `mode` unset.

    The parameters do not tell a default from an explicit mode, so this reads the `mode` argument
    of the outermost JAX function on the stack, such as `take`, `segment_sum` or `at[...].add`.
    The frames of `tracer_module` lie between that function and this one.
    """
    frame, arguments = sys._getframe(1), None
    while frame.f_back:
        module = frame.f_globals.get("__name__", "")
        if module == tracer_module and frame.f_code.co_name == "bind":
            # An operation of the graph is being transformed; the original is the one to check.
            return False
        if frame.f_code.co_name in SUBSCRIPT_FUNCTIONS and module.startswith(
            (tracer_module, "jax.")
        ):
            return True
        if module.startswith("jax."):
            arguments = frame.f_locals if "mode" in frame.f_code.co_varnames else None
        elif module != tracer_module:
            break
        frame = frame.f_back
    if arguments is not None and "mode" in arguments:
        return arguments["mode"] is None
    return is_subscript(source_info_util.current().traceback)


def find_out_of_bounds(
    name: str, params: Mapping[str, Any], shape: Sequence[int], indexes: Sequence[Any], xp: Any
) -> tuple[Any, Any, np.ndarray]:
    """Return out-of-bounds flags, the indexes and the axis sizes, with the indexed axis last."""
    if name == "dynamic_slice":
        starts, axes = xp.stack(indexes), list(range(len(shape)))
    elif name == "gather":
        starts, axes = indexes[0], list(params["dimension_numbers"].start_index_map)
    else:
        starts, axes = indexes[0], list(params["dimension_numbers"].scatter_dims_to_operand_dims)
    sizes = np.array(shape, int)[axes]
    if name.startswith("scatter"):
        # A negative segment number is the usual way to leave a row out.
        return starts >= sizes, starts, sizes
    last = sizes - np.array(params["slice_sizes"], int)[axes]
    return (starts < 0) | (starts > last), starts, sizes


def contains_default_indexing(params: Mapping[str, Any]) -> bool:
    """Return whether a loop or branch with these `params` has `array[index]` in its body."""
    return any(
        contains_default_indexing(equation.params) or is_subscript_equation(equation)
        for jaxpr in jex.jaxprs_in_params(dict(params))
        for equation in jaxpr.eqns
    )


def evaluate_perturbed(closed: Any, is_checked: bool, *arguments: Any) -> list[Any]:
    """Evaluate a closed jaxpr, altering each element that an out-of-bounds index yields.

    The outputs differ from the plain ones only if such an element matters. With `is_checked`,
    every indexing equation at the top level is altered, whatever its mode.
    """
    jaxpr = closed.jaxpr
    names = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(names, [*closed.consts, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, jex.Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        params = dict(equation.params)
        is_altered = (is_checked and is_indexing(primitive.name)) or is_subscript_equation(equation)
        if primitive.name in ("jit", *HIGHER_ORDER_PRIMITIVES):
            params = jax.tree.map(_perturb_body, params)
        elif is_altered and primitive.name.startswith("scatter"):
            params["mode"] = GatherScatterMode.CLIP
        result = primitive.bind(*operands, **primitive.get_bind_params(params))
        if is_altered and not primitive.name.startswith("scatter"):
            altered = ~result if result.dtype == bool else jnp.nan_to_num(result) + 1
            result = jnp.where(_is_in_bounds(equation, operands), result, altered)
        results = result if primitive.multiple_results else [result]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def is_subscript_equation(equation: Any) -> bool:
    return is_indexing(equation.primitive.name) and is_subscript(equation.source_info.traceback)


def _perturb_body(param: Any) -> Any:
    if not isinstance(param, jex.ClosedJaxpr):
        return param
    return jax.make_jaxpr(lambda *args: evaluate_perturbed(param, False, *args))(*param.in_avals)


def _is_in_bounds(equation: Any, operands: Sequence[Any]) -> Any:
    array, *indexes = operands
    params = equation.params
    if equation.primitive.name == "dynamic_slice":
        return ~find_out_of_bounds("dynamic_slice", params, array.shape, indexes, jnp)[0].any()
    layout = params["dimension_numbers"], params["slice_sizes"]
    ones = jnp.ones(array.shape, bool)
    return jax.lax.gather(ones, indexes[0], *layout, mode="fill", fill_value=False)
