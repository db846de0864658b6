"""Sine and cosine from tangents.

In double precision NumPy has SIMD code for the tangent on some processors, but calls libm for each
sine and cosine, which takes over ten times as long. These formulas are accurate to a few ulps.
"""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.introspect import opt_func_info


@functools.cache
def has_vectorized_tangent() -> bool:
    targets = opt_func_info("^tan$", "float64").get("tan", {}).values()
    return any("512" in x["current"] or "V4" in x["current"] for x in targets)


def compute_sine(x: np.ndarray) -> np.ndarray:
    """sin x = 2 t / (1 + t²), where t = tan(x / 2)."""
    half_tangent = np.tan(0.5 * x)
    denominator = np.square(half_tangent)
    denominator += 1
    half_tangent *= 2
    return np.divide(half_tangent, denominator, out=denominator)


def compute_cosine(x: np.ndarray) -> np.ndarray:
    """|cos x| = 1 / √(1 + tan² x), with the sign of tan x · tan(x / 2)."""
    half_angle = 0.5 * x
    tangent = np.tan(2 * half_angle)
    sign = np.tan(half_angle, out=half_angle)
    sign *= tangent
    tangent *= tangent
    tangent += 1
    return np.copysign(np.reciprocal(np.sqrt(tangent, out=tangent), out=tangent), sign, out=sign)
