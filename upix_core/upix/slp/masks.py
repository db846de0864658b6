"""What a mask on a latent means for the evidence.

In NumPyro a masked element has no prior term, so its prior is flat. That holds here for each
element that the rest of the log density reads. An element that nothing reads, as under `obs_mask`
or in a padded array, would make the evidence infinite; it keeps its prior, which integrates to one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from upix.errors import ModelError
from upix.graph import Node, Program, apply, constant, evaluate, rolled_sum, substitute, variable
from upix.slp.prior import draw_site
from upix.staging.interpreter import Run
from upix.staging.sites import MaskedLatent
from upix.staging.statements import Guard, Site
from upix.staging.supports import unwrap

# Whether an element is read is tested at prior draws, by perturbing it where it is masked.
_DRAW_COUNT, _DRAWS_PER_ELEMENT = 128, 12
_MAX_BATCH_ELEMENTS = 2**22


def cancel_masked_priors(run: Run) -> list[Site]:
    """Return factors that cancel the prior of each masked element that the finished `run` reads.

    Raises:
        ModelError: Such an element cannot have a flat prior.
    """
    latents = [x for x in run.masked_latents if not _is_never(x.is_masked)]
    if not latents:
        return []
    with np.errstate(all="ignore"):
        read_flags = _DependenceTest(run, latents).find_read_elements()
    factors = []
    for latent, is_read in zip(latents, read_flags, strict=True):
        site = latent.site
        if is_read.any() and latent.flat_prior_error:
            raise ModelError(f"Site {site.name!r} {latent.flat_prior_error}.{site.source}")
        if is_read.any():
            is_flat = apply(jnp.logical_and, latent.is_masked, constant(is_read))
            log_weight = apply(jnp.negative, site.prior.call(_select_terms, site.value, is_flat))
            factors.append(
                Site(site.name, "factor", log_weight, None, site.source, None, site.plates)
            )
    return factors


class _DependenceTest:
    """Finds the masked elements whose perturbation changes a guard or a term of the density."""

    def __init__(self, run: Run, latents: Sequence[MaskedLatent]) -> None:
        self._latents, self._rng = latents, np.random.default_rng(0)
        sites = [x for x in run.statements if isinstance(x, Site)]
        known: dict[Node, Any] = {}
        for site in (site for site in sites if site.role == "latent"):
            if pin := run.pins.get(site.value):
                known[site.value] = np.full(_DRAW_COUNT, pin.value)
            else:
                known[site.value] = draw_site(site, known, _DRAW_COUNT, self._rng)
        self._draws = {x: np.moveaxis(known[x], -1, 0) for x in known if x.name is not None}
        self._masks = [
            np.broadcast_to(np.moveaxis(mask, -1, 0), (_DRAW_COUNT, *mask.shape[:-1]))
            for mask in evaluate([latent.is_masked for latent in latents], known)
        ]
        counted = {x.site: _get_counted_terms(x) for x in latents}
        terms = [counted.get(site) or site.log_prob for site in sites]
        terms += [x.condition for x in run.statements if isinstance(x, Guard)]
        copies = {
            node: variable(("perturbed", node.name), node.shape, node.dtype)
            for node in (latent.site.value for latent in latents)
        }
        inputs = [*self._draws, *copies.values()]
        pairs = zip(terms, substitute(terms, copies), strict=True)
        changes = [apply(_has_changed, old, new) for old, new in pairs if old is not new]
        self._program = Program(inputs, [rolled_sum(changes)])

    def find_read_elements(self) -> list[np.ndarray]:
        """Return, for each latent, a flag for each of its batch elements."""
        flags = [np.zeros(mask.shape[1:], bool) for mask in self._masks]
        if not self._detect_changes(np.arange(_DRAW_COUNT), self._masks).any():
            return flags
        elements: list[tuple[int, Any]] = [
            (latent_index, index)
            for latent_index, mask in enumerate(self._masks)
            for index in map(tuple, np.argwhere(mask.any(0)))
        ]
        row_size = sum(draws[0].size for draws in self._draws.values())
        batch_size = max(1, _MAX_BATCH_ELEMENTS // (row_size * _DRAWS_PER_ELEMENT))
        for start in range(0, len(elements), batch_size):
            batch = elements[start : start + batch_size]
            rows = np.empty((len(batch), _DRAWS_PER_ELEMENT), int)
            selections = [np.zeros((*rows.shape, *flag.shape), bool) for flag in flags]
            for position, (latent_index, index) in enumerate(batch):
                masked_rows = np.flatnonzero(np.moveaxis(self._masks[latent_index], 0, -1)[index])
                rows[position] = self._rng.choice(masked_rows, _DRAWS_PER_ELEMENT)
                np.moveaxis(selections[latent_index][position], 0, -1)[index] = True
            flat = [selection.reshape(rows.size, *selection.shape[2:]) for selection in selections]
            has_changed = self._detect_changes(rows.ravel(), flat).reshape(rows.shape).any(1)
            for (latent_index, index), is_read in zip(batch, has_changed, strict=True):
                flags[latent_index][index] = is_read
        return flags

    def _detect_changes(self, rows: np.ndarray, selections: Sequence[np.ndarray]) -> np.ndarray:
        """Return whether perturbing the selected elements changes the draw in each of `rows`."""
        perturbed = []
        for latent, selection in zip(self._latents, selections, strict=True):
            values = self._draws[latent.site.value][rows]
            selection = selection.reshape(selection.shape + (1,) * (values.ndim - selection.ndim))
            noise = self._rng.standard_cauchy((len(rows), *[1] * (values.ndim - 1)))
            if latent.site.is_discrete:
                noise = np.sign(noise) * np.ceil(np.abs(noise) / 4)
            else:
                noise = noise * (1 + np.abs(values))
            perturbed.append(np.where(selection, values + noise, values))
        (change_count,) = self._program(*(x[rows] for x in self._draws.values()), *perturbed)
        return change_count > 0


def _is_never(flags: Node) -> bool:
    return flags.is_constant and not flags.value.any()


def _get_counted_terms(latent: MaskedLatent) -> Node:
    is_counted = apply(jnp.logical_not, latent.is_masked)
    return latent.site.prior.call(_select_terms, latent.site.value, is_counted)


def _select_terms(distribution: Any, value: Any, is_selected: Any) -> Any:
    return jnp.where(is_selected, unwrap(distribution).log_prob(value), 0.0)


def _has_changed(old: Any, new: Any) -> Any:
    # NaN shows nothing: an unread element times a zero weight is NaN once it overflows.
    return ~(jnp.isclose(old, new, rtol=1e-9, atol=0) | jnp.isnan(old) | jnp.isnan(new))
