"""The fitted mean-field approximation: its marginals by site name, and draws from it."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from upix.api import Draws
from upix_vmp.cavi import MeanField
from upix_vmp.layout import Layout

_MAX_ENTRIES, _MIN_DRAWS = 2**22, 128
_TINY = np.finfo(float).tiny


class Approximation:
    def __init__(self, layout: Layout, fit: MeanField) -> None:
        self._layout, self._fit = layout, fit
        self._sd = np.zeros(layout.x.size)
        for elements, covariances in fit.blocks:
            self._sd[elements] = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))

    def get_marginals(self) -> dict[str, dict[str, Any]]:
        """Return the NumPyro distribution name and keyword arguments of each latent."""
        families = self._layout.families
        return {name: {"family": families[name], **self._get_parameters(name)} for name in families}

    def sample(self, requested: int, rng: np.random.Generator) -> Draws:
        """Return up to `requested` draws by Latin hypercube sampling, for accurate marginals."""
        layout = self._layout
        capacity = _MAX_ENTRIES // max(1, layout.x.size + layout.z.size)
        count = min(requested, max(_MIN_DRAWS, capacity)) if layout.latents else 1

        def stratify(shape: tuple[int, ...]) -> np.ndarray:
            grid = np.broadcast_to((np.arange(count) + 0.5) / count, (*shape, count))
            return np.moveaxis(rng.permuted(grid, axis=-1), -1, 0)

        def draw_gamma(shape: np.ndarray) -> np.ndarray:
            return np.maximum(special.gammaincinv(shape, stratify(shape.shape)), _TINY)

        normals = np.tile(self._fit.mean, (count, 1))
        for elements, covariances in self._fit.blocks:
            noise = special.ndtri(stratify(elements.shape)).transpose(1, 2, 0)
            normals[:, elements] += (np.linalg.cholesky(covariances) @ noise).transpose(2, 0, 1)
        values, pmfs = {}, {}
        for name, family in layout.families.items():
            elements, params = layout.elements[name], self._get_parameters(name)
            match family:
                case "Normal":
                    values[name] = normals[:, elements]
                case "Gamma" | "InverseGamma":
                    samples = draw_gamma(params["concentration"]) / params["rate"]
                    values[name] = samples ** layout.powers[elements]
                case "Beta":
                    values[name] = special.betaincinv(*params.values(), stratify(elements.shape))
                case "Dirichlet":
                    samples = draw_gamma(params["concentration"])
                    values[name] = samples / samples.sum(axis=-1, keepdims=True)
                case "Categorical":
                    probs, lowest = params["probs"], layout.lowest[elements]
                    is_below = probs.cumsum(axis=-1) < stratify(elements.shape)[..., None]
                    values[name] = lowest + is_below.sum(axis=-1)
                    if not elements.shape:
                        pmfs[name] = (lowest + np.arange(len(probs)), probs)
        return Draws(values, np.full(count, 1 / count), marginals=pmfs)

    def _get_parameters(self, name: str) -> dict[str, np.ndarray]:
        layout, fit, elements = self._layout, self._fit, self._layout.elements[name]
        match layout.families[name]:
            case "Normal":
                return {"loc": fit.mean[elements], "scale": self._sd[elements]}
            case "Gamma" | "InverseGamma":
                return {
                    "concentration": np.abs(fit.natural[layout.log[elements]] + 1),
                    "rate": -fit.natural[layout.power[elements]],
                }
            case "Beta":
                return {
                    "concentration1": fit.natural[layout.log[elements]] + 1,
                    "concentration0": fit.natural[layout.log_complement[elements]] + 1,
                }
            case "Dirichlet":
                return {"concentration": fit.natural[layout.log[elements]] + 1}
        counts = layout.counts[elements][..., None]
        offsets = np.arange(counts.max())
        columns = layout.first_indicator[elements][..., None] + offsets % counts
        return {"probs": np.where(offsets < counts, fit.moments[columns], 0.0)}
