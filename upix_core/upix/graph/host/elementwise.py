"""Rules for the elementwise primitives."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from scipy import special

from upix.graph.host.registry import Rule, has_native_dtypes, has_real_dtypes, register
from upix.graph.host.trigonometry import compute_cosine, compute_sine, has_vectorized_tangent
from upix.graph.node import Node


def _compute_log_gamma(x: np.ndarray) -> np.ndarray:
    result = special.gammaln(x)
    result[x == -np.inf] = np.inf
    return result


_FUNCTIONS: dict[str, Rule] = {
    "abs": np.abs, "add": np.add, "add_any": np.add, "cos": np.cos, "cosh": np.cosh,
    "eq": np.equal, "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log,
    "ne": np.not_equal, "neg": np.negative, "sin": np.sin, "sinh": np.sinh,
    "square": np.square, "sub": np.subtract, "tan": np.tan, "tanh": np.tanh,
    "logistic": lambda x: 1 / (1 + np.exp(-x)), "one_minus_square": lambda x: (1 - x) * (1 + x),
}  # fmt: skip

_REAL_FUNCTIONS: dict[str, Rule] = {
    "acos": np.arccos, "and": np.bitwise_and, "asin": np.arcsin, "atan": np.arctan,
    "atan2": np.arctan2, "ceil": np.ceil, "digamma": special.digamma, "erf": special.erf,
    "erfc": special.erfc, "floor": np.floor, "ge": np.greater_equal, "gt": np.greater,
    "is_finite": np.isfinite, "le": np.less_equal, "lgamma": _compute_log_gamma,
    "log1p": np.log1p, "lt": np.less, "not": np.invert, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "atanh": np.arctanh, "bessel_i0e": special.i0e,
    "bessel_i1e": lambda x: np.copysign(special.i1e(x), x),
    "erf_inv": lambda x: np.copysign(special.erfinv(x), x), "rsqrt": lambda x: 1 / np.sqrt(x),
}  # fmt: skip

# For fewer elements, the further NumPy calls of a sine from tangents can cost more than they save.
_MIN_TANGENT_SIZE = 32

#: Operations where each output element depends only on the same element of every input.
ELEMENTWISE = frozenset({
    *_FUNCTIONS, *_REAL_FUNCTIONS, "clamp", "convert_element_type", "copy", "div", "integer_pow",
    "max", "min", "mul", "pow", "rem", "select_n", "sign", "sqrt", "stop_gradient",
})  # fmt: skip


@register(*_FUNCTIONS, condition=has_native_dtypes)
@register(*_REAL_FUNCTIONS, condition=has_real_dtypes)
def _get_function(node: Node, **_: Any) -> Rule:
    return _FUNCTIONS.get(node.kind) or _REAL_FUNCTIONS[node.kind]


@register("sin", "cos", condition=has_native_dtypes)
def _build_sinusoid(node: Node, **_: Any) -> Rule:
    if node.dtype == np.float64 and node.size >= _MIN_TANGENT_SIZE and has_vectorized_tangent():
        return compute_sine if node.kind == "sin" else compute_cosine
    return _FUNCTIONS[node.kind]


@register("copy", "stop_gradient")
def _build_identity(node: Node, **_: Any) -> Rule:
    return lambda x: x


def _keeps_native_dtype(node: Node) -> bool:
    """False where the parameter `out_dtype` differs from the dtype of the operands."""
    return has_native_dtypes(node) and all(x.dtype == node.dtype for x in node.inputs)


@register("mul", condition=_keeps_native_dtype)
def _build_mul(node: Node, **_: Any) -> Rule:
    if (mask_index := find_mask_operand(node)) is None:
        return np.multiply

    def multiply_by_mask(*operands: np.ndarray) -> np.ndarray:
        product = np.multiply(*operands)
        has_nan = np.count_nonzero(np.isnan(product))
        return np.where(operands[mask_index] == 0, 0, product) if has_nan else product

    return multiply_by_mask


def find_mask_operand(product: Node) -> int | None:
    """Return the index of an operand of `product` that is a converted Boolean of its own shape.

    XLA compiles such a product as a selection, so that False * inf and False * NaN are 0.
    """
    for index, operand in enumerate(product.inputs if product.dtype.kind == "f" else ()):
        is_converted = operand.kind == "convert_element_type" and operand.inputs[0].dtype == bool
        if is_converted and operand.shape == product.shape:
            return index
    return None


@register("div", condition=has_native_dtypes)
def _build_div(node: Node) -> Rule:
    """Integer division truncates. In XLA, x / 0 has all bits set, and INT_MIN / -1 is INT_MIN."""
    if node.dtype.kind not in "iu":
        return np.divide
    all_bits_set = ~np.zeros((), node.dtype)
    return lambda x, y: np.where(y == 0, all_bits_set, (x - np.fmod(x, y)) // y)


@register("rem", condition=has_real_dtypes)
def _build_rem(node: Node) -> Rule:
    """In XLA, the integer remainder of x by 0 is x."""
    if node.dtype.kind == "f" or is_nonzero_constant(node.inputs[1]):
        return np.fmod
    return lambda x, y: np.where(y == 0, x, np.fmod(x, y))


@register("pow", condition=has_real_dtypes)
def _build_pow(node: Node) -> Rule:
    dtype, exponent = node.dtype, node.inputs[1]
    if exponent.dtype != dtype:
        return lambda x, y: np.power(x, y.astype(dtype))
    if exponent.is_constant and (exponent.value != 0.5).all():
        return np.power

    def compute_power(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """NumPy may compute x ** 0.5 as a square root, which differs at -inf and -0.0."""
        result, is_root = np.power(x, y), y == 0.5
        if np.count_nonzero(is_root) and np.count_nonzero(np.signbit(x)):
            return np.where(is_root, np.where(x == -np.inf, np.inf, np.abs(result)), result)
        return result

    return compute_power


@register("integer_pow", condition=has_native_dtypes)
def _build_integer_pow(node: Node, y: int) -> Rule:
    if y == 2:
        return np.square
    if y == 0:
        return np.ones_like

    def exponentiate_by_squaring(x: np.ndarray) -> np.ndarray:
        power = x
        for bit in f"{abs(y):b}"[1:]:
            power = power * power * x if bit == "1" else power * power
        return power if y > 0 else 1 / power

    return exponentiate_by_squaring


@register("sqrt", condition=has_native_dtypes)
def _build_sqrt(node: Node, **_: Any) -> Rule:
    # On the branch cut, XLA reads an imaginary part of -0.0 as 0.0.
    return (lambda x: np.sqrt(x + 0.0)) if node.dtype.kind == "c" else np.sqrt


@register("sign", condition=has_real_dtypes)
def _build_sign(node: Node) -> Rule:
    return (lambda x: np.copysign(np.sign(x), x)) if node.dtype.kind == "f" else np.sign


def is_nonzero_constant(node: Node) -> bool:
    return node.is_constant and bool(node.value.all())


def _compute_extremum(function: np.ufunc, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Apply `np.maximum` or `np.minimum` with -0.0 ordered below 0.0, as XLA does."""
    result, is_tie = function(x, y), x == y
    if not np.count_nonzero(is_tie):
        return result
    return np.where(is_tie, np.where(np.signbit(x) == (function is np.minimum), x, y), result)


def _get_extremum_rule(function: np.ufunc, *operands: Node) -> Rule:
    if operands[0].dtype.kind != "f" or any(map(is_nonzero_constant, operands)):
        return function
    return functools.partial(_compute_extremum, function)


@register("max", "min", condition=has_real_dtypes)
def _build_extremum(node: Node) -> Rule:
    return _get_extremum_rule(np.maximum if node.kind == "max" else np.minimum, *node.inputs)


@register("clamp", condition=has_real_dtypes)
def _build_clamp(node: Node) -> Rule:
    maximum = _get_extremum_rule(np.maximum, node.inputs[0])
    minimum = _get_extremum_rule(np.minimum, node.inputs[2])
    return lambda low, x, high: minimum(maximum(x, low), high)


@register("convert_element_type", condition=has_native_dtypes)
def _build_convert(node: Node, **_: Any) -> Rule:
    source_kind, dtype = node.inputs[0].dtype.kind, node.dtype
    if source_kind in "fc" and dtype.kind in "iu":
        return _build_saturating_cast(dtype)
    if source_kind == "c" and dtype.kind != "c":
        return lambda x: x.real.astype(dtype)
    return lambda x: x.astype(dtype, copy=False)


@functools.cache
def _build_saturating_cast(dtype: np.dtype[Any]) -> Rule:
    """Truncate to the integer `dtype` as XLA does: clamped to its range, and 0 for NaN."""
    limits = np.iinfo(dtype)
    # Both are exact in every floating-point type, which `limits.max` is not.
    low, high = float(limits.min), float(limits.max + 1)

    def cast(x: np.ndarray) -> np.ndarray:
        x = x.real
        result, is_in_range = x.astype(dtype), (x >= low) & (x < high)
        if np.count_nonzero(is_in_range) < x.size:
            result[~is_in_range] = 0
            result[x < low], result[x >= high] = limits.min, limits.max
        return result

    return cast


@register("select_n")
def _build_select(node: Node) -> Rule:
    if node.inputs[0].dtype == bool and len(node.inputs) == 3:
        return lambda predicate, on_false, on_true: np.where(predicate, on_true, on_false)

    def select(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
        """An `index` out of range selects the nearest case."""
        result = np.where(index > 0, cases[-1], cases[0])
        for case_index, case in enumerate(cases[1:-1], 1):
            result = np.where(index == case_index, case, result)
        return result

    return select
