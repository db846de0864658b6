"""The `jax.numpy` expressions that generated programs are composed of.

The names in an expression give its operands: x, y, z are floats; i, j integers; k, m small indices,
some out of range; p, q Booleans; c, d complex numbers. A lower-case operand has any shape that
broadcasts to the program's matrix shape, and an upper-case one is broadcast to it. The names in
`OPTIONS` are static arguments, drawn at random.

Rounding may differ between NumPy and XLA, and XLA does not keep the sign of a zero through sums.
So each value has an `Accuracy`, and a discontinuous function takes only operands that determine it.
Operands are made finite where XLA's own result depends on its optimizations, as for inf * False.
"""

import enum
from typing import NamedTuple


class Accuracy(enum.IntEnum):
    ROUNDED = 0
    UP_TO_ZERO_SIGN = 1
    BITWISE = 2


class Expression(NamedTuple):
    source: str
    operand_accuracy: Accuracy
    result_accuracy: Accuracy


OPTIONS = {
    "axis": [0, 1],
    "axes": [0, 1, None],
    "flag": [False, True],
    "flag2": [False, True],
    "count": [0, 1, 2, 3],
    "exponent": [-3, -2, -1, 0, 1, 2, 3, 5],
    "mode": ["clip", "fill"],
    "side": ["left", "right"],
    "method": ["scan", "scan_unrolled", "sort", "compare_all"],
    "padding": ["constant", "edge", "reflect", "wrap"],
    "real_type": ["float32", "float64"],
    "integer_type": ["int8", "uint8", "int16", "int32", "uint32", "int64"],
}


def _parse(operand_accuracy, result_accuracy, text):
    sources = [source.strip() for line in text.splitlines() for source in line.split(";")]
    return [Expression(source, operand_accuracy, result_accuracy) for source in sources if source]


def _call_each(module, arguments, names):
    return "".join(f"{module}.{name}({arguments});" for name in names.split())


#: Each result element is a copy of an operand element, up to its sign.
MOVES = _parse(Accuracy.ROUNDED, Accuracy.BITWISE, """
    -x; abs(x); jnp.maximum(x, y); jnp.minimum(x, y); jnp.clip(x, 0); jnp.clip(x, y, z)
    lax.clamp(-0.0, X.astype(float), 0.0); nn.relu(x); nn.hard_tanh(x); lax.stop_gradient(x)
    jnp.where(p, x, y); jnp.where(p, x, -jnp.inf); jnp.where(p, i, j); jnp.select([P, Q], [X, Y])
    lax.select_n(K.astype("int32"), X, -X, abs(X)); jnp.choose(k, [x, y, z], mode="clip")
    X.max(axes, keepdims=True); X.min(axes); X.max(axes, initial=-jnp.inf); I.min(axes, initial=5)
    X.max(axes, where=P, initial=0.0); lax.cummax(X, axis, flag); jnp.copy(x); +X; +I
    X.T.reshape(X.shape); X.reshape(X.shape[::-1]).T; X.ravel()[::-1].reshape(X.shape)
    lax.reshape(X, X.shape, (1, 0)); X[None, :, None].squeeze((0, 2)); jnp.flip(X, axes)
    lax.broadcast_in_dim(X.T, (1, *X.shape), (2, 1))[0]
    lax.broadcast_in_dim(X.T, (X.shape[0], 2, X.shape[1]), (2, 0)).max(1)
    jnp.roll(X, count, axes); X[::2, 1::3]; X[:1]; X[:, -1:]; X[0]; X[-1, 0]; X[:, count:count]
    jnp.concatenate([X, Y], axis); jnp.stack([X, Y], count - 1); jnp.tile(x, count)
    jnp.repeat(X, count, axis); jnp.split(X, [1], axis)[flag]; jnp.unstack(X, axis=axis)[0]
    jnp.pad(X, count, padding); jnp.tril(X, count - 1); jnp.diagonal(X, count - 1)
    lax.pad(X, X.dtype.type(2), [(exponent, 1 - count, flag + 0), (count, exponent, 2 * flag2)])
    jnp.take(X, K[0], axis, mode=mode); jnp.take(X, k, mode=mode); jnp.take(I, k, mode=mode)
    jnp.take(P, k, mode="fill"); jnp.take(X[0], K, mode="fill", fill_value=-1.5)
    jnp.take(X, k, mode="wrap"); X[0][abs(K) % X.shape[1]]; X.at[k, m].get(mode=mode)
    jnp.take_along_axis(X, K, axis, mode=mode); X.at[:, K[0]].get(mode=mode)
    X.at[K[:, 0], 1:].get(mode=mode, wrap_negative_indices=False)
    lax.dynamic_slice_in_dim(X, K[0, 0], count, axis)
    jax.vmap(lambda row, at: lax.dynamic_slice(row, (at,), (count,)))(X, K[:, 0])
    lax.dynamic_update_slice(X, X[:1, :2], (K[0, 0], K[-1, -1]))
    X.at[K[0, 0]].set(1.5, mode=mode); X.at[k, m].max(0.5, mode=mode)
    lax.cond(P[0, 0], lambda: X, lambda: -X); lax.switch(K[0, 0], [abs, jnp.negative], X)
""")  # fmt: skip

#: Small errors in the operands give small errors in the result.
WELL_CONDITIONED = _parse(Accuracy.ROUNDED, Accuracy.ROUNDED, """
    x + y; x - y; x * 0.3 - y; x / 3; X.sum(axes, keepdims=flag); X.mean(axes, keepdims=True)
    X.sum(axes, where=P); jnp.nansum(X, axes); X.cumsum(axes); lax.cumsum(X, axis, flag)
    jnp.trace(X); jnp.diff(X, axis=axis); (X - y + z).sum(axes); jnp.hypot(x, y)
    jnp.tanh(x) * jnp.arctan(y); jnp.logaddexp(x, y); jnp.logaddexp2(x, y); jnp.arcsinh(x)
    X[0].at[K].add(Y.astype(X.dtype), mode=mode); X.at[k, m].add(1.5, mode=mode)
    X[0].at[abs(K) % X.shape[1]].add(Y.astype(X.dtype))
    lax.scan(lambda total, row: (total / 2 + row, total), X[0], X, reverse=flag)[1]
""" + _call_each("nn", "x", "sigmoid softplus log_sigmoid elu leaky_relu soft_sign hard_sigmoid")
    + _call_each("special", "x", "erf erfc expit ndtr"))  # fmt: skip

#: Exact on operands that are small multiples of a power of two.
EXACT = _parse(Accuracy.UP_TO_ZERO_SIGN, Accuracy.UP_TO_ZERO_SIGN, """
    x + y; x - y; x + jnp.clip(i, 0, 5); x - p; jnp.clip(i, 0, 9).astype(real_type)
    x.astype(real_type); x.astype("float16").astype(x.dtype); jnp.fmod(x, y); x % y; jnp.sign(x)
    (x.astype("bfloat16") + 1).astype(x.dtype); jnp.sort(X, axis); jnp.fmax(x, y); jnp.modf(x)[0]
    jnp.heaviside(x, y); jnp.nan_to_num(x, posinf=3.0, neginf=-3.0); jnp.nanmin(X, axes)
    jnp.where(x == y, y, x); nn.one_hot(K[:, 0], X.shape[1]) - 1
    jnp.eye(*X.shape) - 1
    lax.top_k(X, count)[0]; jnp.median(X, axis); lax.complex(*jnp.array([X, Y])); jnp.real(c)
    x < y; x <= y; x > i; x >= 0.5; x == y; x != x; i < j; i == j; p & q; p | q; p ^ q; ~p; p < q
    P.all(axes); P.any(axes); P.sum(axes); P.max(axes); P.cumsum(axis); P @ Q.T; p & True
    X.argmax(axes); X.argmin(axes); I.argmax(axis); P.argmin(axis); jnp.argsort(X, axis)
    jnp.count_nonzero(X, axes); jnp.isclose(x, y); jnp.isin(x, Y[0]); x.astype(bool); c == d
    x.astype(integer_type); (x * 2.0**30).astype(integer_type); i.astype(integer_type)
    i + j; i - j; i * j; i // (j - 1); i % j; jnp.fmod(i, j); lax.div(I, ~J.astype(I.dtype)); i % 1
    i & j; i | j; i ^ j; ~i; -i; abs(i); jnp.sign(i); i**count; jnp.maximum(i, j); i << count
    I.sum(axes); I.prod(axes); I.cumsum(axis); I.cumprod(axis); I @ J.T; i * p
    jnp.bitwise_and.reduce(I, axis); lax.reduce_or(I, (axis,))
    jnp.matmul(I.astype("int8"), J.astype("int8").T, preferred_element_type="int32")
    jnp.bincount(K.ravel(), length=4); jnp.digitize(x, jnp.arange(-2.0, 3), flag)
    jnp.searchsorted(jnp.sort(X[0]), y, side, method=method)
    jnp.searchsorted(jnp.array([-jnp.inf, 0, 0, 1, jnp.inf, jnp.nan]), y, side, method=method)
""" + _call_each("jnp", "x", "floor ceil round trunc isnan isinf isfinite isneginf"))  # fmt: skip

#: Poles, domain boundaries and inf * 0 make these depend on the exact operands.
ILL_CONDITIONED = _parse(Accuracy.UP_TO_ZERO_SIGN, Accuracy.ROUNDED, """
    x * y; make_finite(x) * p; x * y + z; -x * jnp.tanh(y) * z; x**2; x**count; abs(x) ** y; 2**x
    (X * y).sum(axes); (x * Y * z - 1).sum(axes); ((X - y) ** 2 * z).sum(axes); X.var(axes)
    X.prod(axes); X[:, :5].cumprod(1); X @ Y.T @ Z; X[0] @ Y.T; jnp.einsum("ij,ij->i", X, Y)
    jnp.einsum("ij,kj->jki", X, Y); jnp.outer(X[:, 0], Y[0]); jnp.linalg.norm(X, axis=axis)
    jnp.matmul(X.astype("float32"), Y.astype("float32").T, preferred_element_type="float64")
    jnp.polyval(X[0, :3], y); jnp.convolve(make_finite(X[0]), make_finite(Y[0, :2]), "same")
    special.xlogy(x, y); special.xlog1py(x, y); special.i0e(x); (make_finite(x) * (Y > z)).sum(axes)
    special.betaln(abs(make_finite(x)) + 0.5, jnp.clip(i, 1, 9))
    nn.logsumexp(X, axes, keepdims=flag); nn.logsumexp(X + y, axes); nn.softmax(X, axes)
    nn.logsumexp(X * 300 - y, axes); nn.logsumexp(X, axes, where=P); nn.log_softmax(X, axes)
    nn.logsumexp(X, axes, b=abs(Y)); lax.cumlogsumexp(X, axis); special.erfinv(x / 4)
    jnp.log(jnp.exp(X - X.max(axes, keepdims=True)).sum(axes)) + X.max(axes)
    jnp.log(jnp.exp(X - Y.max(axes, keepdims=True)).sum(axes)) + Y.max(axes)
    jax.grad(lambda v: nn.logsumexp(v + y, axes).sum())(X)
    jax.grad(lambda v: (jnp.take(v, K, mode=mode) * Y).sum())(X[0])
    stats.norm.logpdf(X, y, abs(z)).sum(axes); stats.poisson.logpmf(abs(K), abs(x)).sum(axes)
    stats.gamma.logpdf(x, 2.5); stats.t.logpdf(x, 3); stats.laplace.cdf(x); special.logit(x / 4)
    jnp.linalg.cholesky(make_gram_matrix(X))
    jnp.linalg.cholesky(make_gram_matrix(X).at[-1, -1].add(-99 * P[0, 0]))
    triangular_solve(make_gram_matrix(X), make_finite(X), left_side=True, unit_diagonal=flag)
    linalg.solve_triangular(make_gram_matrix(X), make_finite(Y), flag2 + 0, flag)
    triangular_solve(make_gram_matrix(X.T), make_finite(X), lower=flag, transpose_a=flag2)
    abs(make_finite(c) * make_finite(d) + 1); jnp.exp(make_finite(c)).imag; make_finite(C).sum(axes)
    abs(jnp.exp(make_finite(C)).sum(axes)); make_finite(C) @ make_finite(X).T
    jnp.sqrt(make_finite(c)) / (make_finite(d) + 10); jnp.tanh(make_finite(c)) ** 3
""" + _call_each("jnp", "x", """
        exp exp2 expm1 log log2 log10 log1p sqrt cbrt square sin cos tan sinh cosh arcsin arccos
        arctanh arccosh sinc""")
    + _call_each("nn", "x", "gelu silu selu mish")
    + _call_each("special", "x", "gammaln entr log_ndtr ndtri"))  # fmt: skip

#: These also depend on the sign of a zero.
SIGN_SENSITIVE = _parse(Accuracy.BITWISE, Accuracy.ROUNDED, """
    x / y; 1 / x; x**exponent; x**y; x**k; lax.rsqrt(x); jnp.arctan2(x, y); jnp.copysign(1, x)
    1 / jnp.sign(x); special.digamma(x); (X / y).sum(axes); (-X * y / z).sum(axes)
    1 / jnp.where(x == 0, 0, x)
""")  # fmt: skip

EXPRESSIONS = [*MOVES, *WELL_CONDITIONED, *EXACT, *ILL_CONDITIONED, *SIGN_SENSITIVE]
