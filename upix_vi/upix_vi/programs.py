"""Guides written as programs, with `sample` and `param`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions import Delta, biject_to, constraints

from upix import ModelError
from upix.analysis import unwrap
from upix.api import SLP, Array
from upix_vi.guides import Family


@dataclass(frozen=True)
class GuideProgram:
    """A function that takes the model's arguments and samples each latent of the SLP.

    A site that the path pins has that value in the guide too, so the guide may branch on it.
    Each SLP has parameters of its own.
    """

    function: Callable[..., Any]

    def family(self, slp: SLP) -> Family:
        return _ProgramFamily(self.function, slp)


@dataclass(frozen=True)
class _ProgramFamily:
    function: Callable[..., Any]
    slp: SLP
    is_standard: ClassVar[bool] = False
    learning_rate: ClassVar[float] = 0.1

    def init(self, rng: np.random.Generator) -> Any:
        trace = self._trace_guide(self.noise(rng), {}, {})
        sampled = {name: site for name, site in trace.items() if site["type"] == "sample"}
        expected_shapes = {site.name: site.value.shape for site in self.slp.latents}
        for name in sorted((sampled.keys() | expected_shapes.keys()) - self.slp.pinned.keys()):
            if name not in sampled:
                raise self._create_error(f"does not sample site {name!r}")
            if name not in expected_shapes:
                raise self._create_error(
                    f"samples {name!r}, which is not a continuous latent of it"
                )
            if (shape := np.shape(sampled[name]["value"])) != expected_shapes[name]:
                raise self._create_error(
                    f"gives site {name!r} shape {shape}, not {expected_shapes[name]}"
                )
            if sampled[name]["fn"].is_discrete or isinstance(unwrap(sampled[name]["fn"]), Delta):
                raise self._create_error(f"has no density for the continuous site {name!r}")
        unconstrained = {
            name: np.asarray(_get_bijection(site).inv(jnp.asarray(site["value"], float)))
            for name, site in trace.items()
            if site["type"] == "param"
        }
        if not unconstrained:
            raise self._create_error("has no param to train")
        return unconstrained

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)

    def draw(self, parameters: Any, noise: Array) -> Array:
        trace = self._trace_guide(noise, parameters, {})
        values = (trace[site.name]["value"] for site in self.slp.latents)
        return self.slp.space.unconstrainer.trace(*values)[0]

    def log_density(self, parameters: Any, point: Array) -> Array:
        space = self.slp.space
        values = dict(zip(space.slices, space.constrainer.trace(point), strict=True))
        trace = self._trace_guide(np.zeros(2, np.uint32), parameters, values)
        total = space.log_jacobian.trace(point)[0]
        for name, value in values.items():
            guide = trace[name]["fn"]
            total += jnp.where(guide.support(value), guide.log_prob(value), -jnp.inf).sum()
        return total

    def _trace_guide(self, key_data: Array, parameters: Any, values: Mapping[str, Any]) -> Any:
        fixed_values = {**self.slp.pinned, **values}

        def get_site_value(site: Any) -> Any:
            if site["type"] == "param" and site["name"] in parameters:
                return _get_bijection(site)(parameters[site["name"]])
            return fixed_values.get(site["name"]) if site["type"] == "sample" else None

        seeded = handlers.seed(
            self.function, jax.random.wrap_key_data(key_data, impl="threefry2x32")
        )
        model = self.slp.registry.model
        try:
            run = handlers.trace(handlers.substitute(seeded, substitute_fn=get_site_value))
            return run.get_trace(*model.args, **model.kwargs)
        except jax.errors.ConcretizationTypeError as error:
            raise self._create_error(
                "branches on a value that the path does not pin. Choose a guide for each SLP, as "
                "with method=lambda slp: VI(guide=...)"
            ) from error

    def _create_error(self, problem: str) -> ModelError:
        return ModelError(f"The guide for {self.slp} {problem}.")


def _get_bijection(site: Any) -> Any:
    return biject_to(site["kwargs"].get("constraint", constraints.real))
