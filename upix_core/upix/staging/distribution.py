"""A NumPyro distribution split into its fixed form and the nodes that are its parameters."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from upix.graph import Node, Symbol, ancestors, apply, substitute, variable
from upix.graph.host.linalg import LARGE_MATRIX_SIZE
from upix.graph.recording.broadcasting import cast_node
from upix.graph.recording.tracer import as_node
from upix.staging.stable_densities import REPLACED_METHODS, replace_methods
from upix.staging.supports import WRAPPERS, has_mask, is_in_support, unwrap

_OBJECTS = (dist.Distribution, transforms.Transform, constraints.Constraint)
_SINGLETONS = {id(x): name for name, x in vars(constraints).items() if isinstance(x, _OBJECTS)}
_BOUNDS = ("low", "high", "lower_bound", "upper_bound")
_CLAMPED_FAMILIES = (dist.BernoulliProbs, dist.BinomialProbs, dist.CategoricalProbs)
_CAPTURED = "_upix_captured"
_DERIVED_ATTRIBUTES = frozenset({"_validate_args", _CAPTURED, *REPLACED_METHODS})


class _Form(NamedTuple):
    structure: Hashable
    #: The latents that the distribution's own code closes over, as an SDE's drift may. The last
    #: parameters stand for them.
    captured: tuple[Node, ...]
    has_user_code: bool = False


@dataclass(frozen=True)
class StagedDistribution:
    """A NumPyro distribution as a fixed `form` and the nodes of its `parameters`.

    Sites of the same structure have equal forms, and share the traces made for them.
    """

    form: _Form
    parameters: tuple[Node, ...]

    @staticmethod
    def of(distribution: dist.Distribution) -> StagedDistribution:
        """Stage `distribution`, whose parameters may be symbols."""
        splitter = _Splitter(convert_to_wide_node)
        structure = splitter.split(distribution)
        staged = StagedDistribution(_Form(structure, ()), tuple(splitter.parameters))
        if not splitter.has_user_code:
            return staged
        captured = splitter.captured or {x: x for x in _find_captured(staged, distribution)}
        form = _Form(structure, tuple(captured), has_user_code=True)
        return StagedDistribution(form, (*staged.parameters, *captured.values()))

    def call(self, function: Callable[..., Any], *values: Node) -> Any:
        """Return the nodes of `function(distribution, *values)`, for a module-level `function`."""
        static = (function, self.form, len(values))
        return apply(call_rebuilt, *values, *self.parameters, static=static)

    def build(self) -> dist.Distribution:
        """Return the distribution itself, with symbols as its parameters."""
        distribution = _rebuild(self.form.structure, map(Symbol, self.parameters))
        if self.form.captured:
            vars(unwrap(distribution))[_CAPTURED] = _pair_captured(self.form, self.parameters)
        return distribution

    @property
    def is_constant(self) -> bool:
        """Whether no parameter depends on a latent."""
        return all(parameter.is_constant for parameter in self.parameters)


def split_distribution[T](
    distribution: dist.Distribution, convert: Callable[[Any], T]
) -> tuple[_Form, list[T]]:
    """Return the form of a distribution that captures no latent, and `convert` of its arrays."""
    splitter = _Splitter(convert)
    return _Form(splitter.split(distribution), ()), splitter.parameters


def call_rebuilt(function: Callable[..., Any], form: _Form, value_count: int, *symbols: Any) -> Any:
    """Return `function(distribution, *values)`; `symbols` are the values, then the parameters."""
    distribution = _rebuild(form.structure, iter(symbols[value_count:]))
    results = function(distribution, *symbols[:value_count])
    if not form.captured:
        return results
    replacements = _pair_captured(form, list(map(as_node, symbols)))
    return jax.tree.map(lambda x: Symbol(*substitute([as_node(x)], replacements)), results)


def _pair_captured(form: _Form, parameters: Sequence[Node]) -> dict[Node, Node]:
    return dict(zip(form.captured, parameters[-len(form.captured) :], strict=True))


def _find_captured(staged: StagedDistribution, distribution: dist.Distribution) -> list[Node]:
    shape = tuple(map(operator.index, distribution.shape()))
    value = variable(("value",), shape, get_value_dtype(distribution))
    inputs = [variable(("parameter", i), x.shape, x.dtype) for i, x in enumerate(staged.parameters)]
    log_density = StagedDistribution(staged.form, tuple(inputs)).call(compute_log_density, value)
    return [node for node in ancestors([log_density]) if isinstance(node.name, str)]


def get_value_dtype(distribution: dist.Distribution) -> type:
    return np.int64 if distribution.is_discrete else np.float64


def convert_to_wide_node(value: Any) -> Node:
    """Return a node for `value` in 64 bits."""
    node = as_node(value)
    wide = {"f": np.float64, "i": np.int64, "u": np.int64}.get(node.dtype.kind, node.dtype)
    return cast_node(node, wide)


def compute_log_density(distribution: dist.Distribution, value: Any) -> Any:
    """Return the log density of a `value` that is known to be in the support."""
    return distribution.log_prob(value)


def compute_checked_log_density(distribution: dist.Distribution, value: Any) -> Any:
    """Return the log density of any `value`. NumPyro's formulas go on past the support."""
    return jnp.where(is_in_support(distribution, value), distribution.log_prob(value), -jnp.inf)


def build_latent_log_mass(staged: StagedDistribution, value: Node) -> Node:
    """Return the log mass of a discrete latent, which is -inf at an outcome of probability zero.

    NumPyro clamps such a probability, so inference would reach states that the model rules out.
    """
    is_degenerate = staged.call(_has_zero_probability)
    # A parameter that is itself a continuous latent is in the interior of its support.
    is_interior = all(isinstance(x.name, str) and x.dtype.kind == "f" for x in staged.parameters)
    if is_interior or (is_degenerate.is_constant and not is_degenerate.value.any()):
        return staged.call(compute_checked_log_density, value)
    return staged.call(_compute_unclamped_log_mass, value)


def _has_zero_probability(distribution: dist.Distribution) -> Any:
    base = unwrap(distribution)
    if type(base) not in _CLAMPED_FAMILIES or has_mask(distribution):
        return jnp.asarray(False)
    return jnp.any((base.probs == 0) | (base.probs == 1))


def _compute_unclamped_log_mass(distribution: dist.Distribution, value: Any) -> Any:
    base, log_mass = unwrap(distribution), compute_checked_log_density(distribution, value)
    if type(base) is dist.CategoricalProbs:
        return jnp.where(log_mass <= jnp.finfo(log_mass.dtype).min, -jnp.inf, log_mass)
    trial_count = getattr(base, "total_count", 1)
    is_impossible = ((base.probs == 0) & (value > 0)) | ((base.probs == 1) & (value < trial_count))
    event_axes = tuple(range(-distribution.event_dim, 0))
    return jnp.where(is_impossible.any(event_axes), -jnp.inf, log_mass)


def find_gaussian_parts(staged: StagedDistribution, value: Node) -> tuple[Node, Node] | None:
    """Return the covariance and residual of a large multivariate normal with random covariance."""
    if len(value.shape) != 1 or value.size**2 < LARGE_MATRIX_SIZE:
        return None
    parts = staged.call(_get_covariance_and_residual, value)
    return parts if parts and not parts[0].is_constant else None


def _get_covariance_and_residual(distribution: dist.Distribution, value: Any) -> Any:
    is_unbatched = type(distribution) is dist.MultivariateNormal and not distribution.batch_shape
    if is_unbatched and "covariance_matrix" in vars(distribution):
        return distribution.covariance_matrix, value - distribution.loc
    return None


class _Opaque:
    """An attribute that is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Splitter:
    """Walks attributes, not the pytree, because users' subclasses seldom declare theirs."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        self.parameters: list[Any] = []
        self.captured: dict[Node, Node] = {}
        #: Whether a class or callable from outside NumPyro was seen, which may close over latents.
        self.has_user_code = False

    def split(self, value: Any) -> Any:
        """Return the structure of `value`, and append its arrays to `parameters`."""
        if id(value) in _SINGLETONS:
            return "singleton", _SINGLETONS[id(value)]
        if isinstance(value, _OBJECTS):
            self.has_user_code |= not type(value).__module__.startswith("numpyro.")
            self.captured |= vars(value).get(_CAPTURED, {})
            fields = [
                (key, self.split(_normalize_attribute(value, key, part)))
                for key, part in vars(value).items()
                if key not in _DERIVED_ATTRIBUTES and not isinstance(part, weakref.ref)
            ]
            return "object", type(value), tuple(fields)
        if isinstance(value, float | np.floating | np.ndarray | jax.Array) or hasattr(
            value, "to_numpy"
        ):
            self.parameters.append(self._convert(value))
            return ("parameter",)
        if isinstance(value, dict):
            return "dict", type(value), tuple((key, self.split(x)) for key, x in value.items())
        if type(value) in (tuple, list):
            return "sequence", type(value), tuple(map(self.split, value))
        self.has_user_code |= not isinstance(value, int | np.integer | np.bool | str | None)
        return "fixed", value if isinstance(value, Hashable) else _Opaque(value)


def _normalize_attribute(owner: Any, key: str, value: Any) -> Any:
    """Return numeric arguments as arrays, and sampled sizes as the ints that the path fixes."""
    if key in getattr(owner, "arg_constraints", ()) or key in _BOUNDS:
        return np.asarray(value) if isinstance(value, int | np.integer | list | tuple) else value
    if key.endswith(("_shape", "_sizes")) and isinstance(value, tuple | dict):
        return jax.tree.map(operator.index, value)
    is_sampled_size = isinstance(value, Symbol) and not value.shape and value.dtype.kind == "i"
    if is_sampled_size and isinstance(owner, dist.Distribution):
        return operator.index(value) if key in owner.gather_pytree_aux_fields() else value
    return value


def _rebuild(structure: Any, parameters: Iterator[Any], is_outermost: bool = True) -> Any:
    match structure:
        case ("object", kind, fields):
            value = object.__new__(kind)
            wraps = is_outermost and issubclass(kind, WRAPPERS)
            vars(value).update((key, _rebuild(part, parameters, wraps)) for key, part in fields)
            if issubclass(kind, dist.Distribution):
                # The base of a mixture or a transform checks its own support.
                value._validate_args = not is_outermost
                replace_methods(value)
            return value
        case ("parameter",):
            return next(parameters)
        case ("dict", kind, items):
            return kind((key, _rebuild(part, parameters, False)) for key, part in items)
        case ("sequence", kind, parts):
            return kind(_rebuild(part, parameters, False) for part in parts)
        case ("singleton", name):
            return getattr(constraints, name)
    return structure[1].value if isinstance(structure[1], _Opaque) else structure[1]
