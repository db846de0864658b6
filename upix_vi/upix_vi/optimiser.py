"""One calling convention for optax's optimisers, whose arguments and states vary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from upix.api import Array

# The keywords that `update` may require. Line searches refuse any that they do not use.
_KEYWORD_SETS = ((), ("value",), ("value", "grad", "value_fn"), ("obj_fn",), ("grad_fn",))


@dataclass(frozen=True)
class Optimiser:
    """An optax transformation whose state is a list of numeric arrays."""

    transformation: optax.GradientTransformation
    keywords: tuple[str, ...]
    #: Whether it updates `optax.LookaheadParams`, whose slow part is then kept in the state.
    is_lookahead: bool

    @staticmethod
    def adapt(transformation: optax.GradientTransformation, parameters: Any) -> Optimiser:
        """Find the keywords that `transformation` requires, by tracing one update."""
        state = jax.eval_shape(transformation.init, parameters)
        errors = []
        for keywords in _KEYWORD_SETS:
            optimiser = Optimiser(transformation, keywords, isinstance(state, optax.LookaheadState))
            try:
                jax.eval_shape(optimiser._update_once, parameters)
                return optimiser
            except (TypeError, ValueError) as error:
                errors.append(error)
        raise ValueError(f"optimiser cannot update the guide's parameters: {errors[0]}")

    @property
    def evaluates_objective(self) -> bool:
        return any(keyword.endswith("_fn") for keyword in self.keywords)

    def init(self, parameters: Any) -> list[Array]:
        return _unwrap_keys(self._create_state(parameters))

    def update(
        self,
        gradient: Any,
        leaves: list[Array],
        parameters: Any,
        value: Array,
        objective: Callable[[Any], Array] | None,
    ) -> tuple[Any, list[Array]]:
        """Return the change of `parameters` and the leaves of the next state."""
        state, slow = _wrap_keys(leaves, jax.eval_shape(self._create_state, parameters))
        available = {"value": value, "grad": gradient, "value_fn": objective, "obj_fn": objective}
        available["grad_fn"] = lambda x, _: jax.grad(objective)(x)  # type: ignore[arg-type]
        extra_arguments = {keyword: available[keyword] for keyword in self.keywords}
        wrapped_parameters = (
            optax.LookaheadParams(parameters, slow) if self.is_lookahead else parameters
        )
        updates: Any
        updates, state = self.transformation.update(
            gradient, state, wrapped_parameters, **extra_arguments
        )
        if self.is_lookahead:
            updates, slow = updates.fast, optax.apply_updates(slow, updates.slow)
        return updates, _unwrap_keys((state, slow))

    def _create_state(self, parameters: Any) -> tuple[Any, Any]:
        return self.transformation.init(parameters), parameters if self.is_lookahead else None

    def _update_once(self, x: Any) -> Any:
        return self.update(x, self.init(x), x, jnp.zeros(()), optax.tree.sum)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _unwrap_keys(state: Any) -> list[Array]:
    """The leaves of `state`, with random keys as integer arrays, which NumPy can hold."""
    return [jax.random.key_data(x) if _is_key(x) else x for x in jax.tree.leaves(state)]


def _wrap_keys(leaves: list[Array], template: Any) -> Any:
    """The inverse of `_unwrap_keys`, for a state with the structure of `template`."""
    expected, tree = jax.tree.flatten(template)
    pairs = zip(leaves, expected, strict=True)
    wrapped = [jax.random.wrap_key_data(x, dtype=y.dtype) if _is_key(y) else x for x, y in pairs]
    return jax.tree.unflatten(tree, wrapped)
