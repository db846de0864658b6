"""The posterior over SLPs, and over the variables in them."""

from __future__ import annotations

import operator
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from upix.results.catalogue import Catalogue, build_catalogue
from upix.results.components import (
    ComponentSet,
    gather_components,
    resolve_attributes,
    select_components,
    sort_slps,
)
from upix.results.dataframes import tabulate_slps, tabulate_variables
from upix.results.exchangeability import find_component_sets
from upix.results.figures import plot_corner, plot_intensity
from upix.results.inference_data import to_arviz
from upix.results.plots import plot_error, plot_moving_chains, plot_trace
from upix.results.plottable import PlottableMixture
from upix.results.prediction import Prediction, predict
from upix.results.record import RunRecord, SLPResult
from upix.results.reweighting import reweight
from upix.results.scoring import BestDraw, evaluating_model, find_best_draw
from upix.results.storage import read_record, save
from upix.results.summary import Summary, summarise
from upix.results.thinning import thin_slps
from upix.slp.slp import Registry

if TYPE_CHECKING:
    import jax
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from xarray import DataTree

    from upix.staging.model import Model


# The number of resampled draws behind a catalogue, and behind an intensity plot.
_CATALOGUE_DRAW_COUNT, _INTENSITY_DRAW_COUNT = 2000, 20_000


@dataclass(frozen=True, repr=False, eq=False)
class Result(RunRecord, PlottableMixture[SLPResult]):
    """The result of a run. A name is that of a site or a `deterministic`, or "return"."""

    def summary(self, names: Collection[str] | None = None, max_slps: int = 10) -> Summary:
        """Return tables of the `max_slps` highest-weight SLPs and of the variables, and warnings.

        The variables are as many as fit a screen, or `names` in full.
        """
        shown = self._sorted
        summary = summarise(shown, [names] if isinstance(names, str) else names, max_slps)
        if keys := " and by ".join(x.key_name for x in self._component_sets):
            note = f"Exchangeable components are shown sorted by {keys}."
            if any(map(operator.is_not, shown.slps, self.slps)):
                note += " To sort them in mean() and draws() too, use sort_components()."
            summary = replace(summary, parts=[*summary.parts, note])
        return summary

    def to_dataframe(
        self,
        table: Literal["variables", "slps"] = "variables",
        names: Collection[str] | None = None,
    ) -> DataFrame:
        """Return a table of the summary in full, as a pandas DataFrame of numbers.

        `names` limits the table of variables.
        """
        if table not in ("variables", "slps"):
            raise ValueError(f'table must be "variables" or "slps", not {table!r}')
        if table == "slps":
            return tabulate_slps(self)
        return tabulate_variables(self._sorted, [names] if isinstance(names, str) else names)

    def sort_components(
        self, by: str | None = None, *, element: int = 0, together: Collection[str] | None = None
    ) -> Self:
        """Return a copy in which the components of each draw are in ascending order of `by`.

        All arrays, numbered sites, labels and derived values of a component move with it.

        Args:
            by: An array with an entry for each component, or a series of sites such as "mu_*". By
                default each exchangeable set is sorted by the variable that separates it best.
            element: The flat index of the element to sort by, if each entry is an array.
            together: The names to permute with `by`, arrays along their first axis. By default
                those whose joint permutation leaves the model's density unchanged.
        """
        if by is None:
            return self._sorted
        chosen, is_exchangeable = select_components(self, self._component_sets, by)
        if together is not None:
            names = [together] if isinstance(together, str) else together
            others = (resolve_attributes(self, name)[0] for name in names)
            chosen = ComponentSet(tuple(dict.fromkeys((chosen.key, *others))), chosen.key)
        elif not is_exchangeable and len(chosen.attributes) > 1:
            warnings.warn(
                f"The model does not show that the components of {by!r} are exchangeable. Permuted "
                f"all of equal length: {[x.pattern for x in chosen.attributes]}. Pass `together` "
                "to choose the names.",
                stacklevel=2,
            )
        chosen = replace(chosen, element=element)
        kept = [x for x in self._component_sets if set(x.attributes).isdisjoint(chosen.attributes)]
        return replace(self, slps=sort_slps(self.slps, [chosen]), component_sets=(*kept, chosen))

    def build_catalogue(self, by: str, *, min_probability: float = 0.05) -> Catalogue:
        """Match components across all SLPs, and return the sources that they stand for.

        Args:
            by: The position of a component: an array, or a series of sites such as "mu_*". Each
                position may be a vector of coordinates.
            min_probability: Sources that are less probable are not listed.
        """
        if not 0 < min_probability < 1:
            raise ValueError(f"min_probability must be between 0 and 1, not {min_probability!r}")
        chosen, _ = select_components(self, self._component_sets, by)
        sources = self.resample(_CATALOGUE_DRAW_COUNT, np.random.default_rng(0))
        attributes, counts = gather_components(sources, chosen.key, chosen.attributes)
        key = chosen.key.pattern
        return build_catalogue(attributes, key, counts, min_probability, self.effective_size)

    def plot_intensity(
        self, name: str, *, bins: Any = None, log: bool = False, axes: Axes | None = None
    ) -> Figure:
        """Plot the expected number of components per unit of `name`, over all SLPs.

        Args:
            name: The position of a component, as in `build_catalogue`. Two coordinates give a map.
            bins: The number of bins, or their edges.
            log: Whether the axis is logarithmic, and the intensity per decade.
            axes: The matplotlib axes to draw on, in place of a new figure.
        """
        key = select_components(self, self._component_sets, name)[0].key
        sources = self.resample(_INTENSITY_DRAW_COUNT, np.random.default_rng(0))
        positions = gather_components(sources, key, ())[0][key.pattern]
        return plot_intensity(positions, _INTENSITY_DRAW_COUNT, key.pattern, bins, log, axes)

    def plot_corner(
        self, names: Sequence[str] | None = None, slp: int | str | SLPResult | None = None
    ) -> Figure:
        """Plot the marginal of each element of `names`, and the 50% and 90% regions of each pair.

        `slp` defaults to the SLP of highest weight that has all `names`. These default to its
        continuous scalars and short arrays.
        """
        names = [names] if isinstance(names, str) else names
        shown = self._sorted
        if slp is None:
            holders = shown.holders(names[0]) if names else shown.slps
            complete = (x for x in holders if all(name in x.names for name in names or ()))
            source = next(complete, holders[0])
        else:
            source = shown.slp(slp.label if isinstance(slp, SLPResult) else slp)
        sets = [x for x in self._component_sets if any(map(x.covers, names or source.names))]
        return plot_corner(source, names, " and by ".join(x.key_name for x in sets))

    def find_best_draw(
        self,
        slp: int | str | SLPResult = 0,
        *,
        by: Literal["likelihood", "posterior"] = "likelihood",
        model: Model | None = None,
    ) -> BestDraw:
        """Return the stored draw of `slp` with the highest likelihood, or posterior density.

        A loaded result needs the fitted `model`.
        """
        source = self.slp(slp)
        return find_best_draw(self._get_registry(model), source, by)

    def reweight(self, other: Model, *, model: Model | None = None) -> Result:
        """Return the result of the model `other`, by importance weights on these draws.

        Args:
            other: A model with the same latents and decisions, as with other priors.
            model: The fitted model, which a loaded result needs.

        Raises:
            ReweightingError: The draws do not cover the new posterior: Pareto k is above 0.7, or
                weight moves to SLPs or values that have no draws.
        """
        with evaluating_model():
            return reweight(self, self._get_registry(model), self._get_registry(other))

    def plot_trace(self, name: str, slp: int | str | None = None, index: Any = None) -> Figure:
        """Plot the chains of `name` in one SLP, by default the one of highest weight with it.

        Chains that move between SLPs are by default shown whole, with gaps where `name` is absent.
        """
        slps = self.holders(name) if slp is None else [self.slp(slp)]
        if self.slp_ranks is not None:
            return plot_moving_chains(self, slps, name, index)
        return plot_trace(slps[0], name, index)

    def plot_error(self) -> Figure:
        """Plot the standard error, log Z and the number of SLPs over the run."""
        return plot_error(self)

    def predict(
        self,
        model: Model,
        *,
        draws: int = 4000,
        seed: int | jax.Array = 0,
        fresh: Collection[str] = (),
        fitted_model: Model | None = None,
    ) -> Prediction:
        """Sample the posterior predictive: run `model` with latents from the posterior.

        Sites that the posterior lacks are drawn from their distributions. Observed sites are
        drawn too, and their data get a log predictive density.

        Args:
            model: The model called with the new inputs, and with the outcomes or None for them.
            draws: The number of runs.
            seed: An int or a JAX key.
            fresh: Latents that belong to the fitted observations, such as their cluster labels,
                and must be resampled for new ones. `*` matches any text.
            fitted_model: The fitted model with its data. A loaded result needs it for
                `log_density` where few of its draws explain the new data.
        """
        fresh = [fresh] if isinstance(fresh, str) else fresh
        return predict(self, model, draws, seed, fresh, fitted_model)

    def to_arviz(
        self,
        slp: int | str | SLPResult | None = None,
        *,
        draws: int | None = None,
        seed: int | jax.Array = 0,
        model: Model | None = None,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
    ) -> DataTree:
        """Return the posterior, its log likelihoods and log priors, data and replicas, for ArviZ.

        Args:
            slp: One SLP, by rank or label, with its chains if it has any. By default all SLPs
                are resampled into one chain, of the names that they share.
            draws: How many to resample. By default the effective sample size, at most 4,000.
            seed: An int or a JAX key.
            model: The fitted model, which a loaded result needs for all but the posterior.
            coords: The labels along each dimension. A plate is a dimension of its name.
            dims: The names of each variable's dimensions, in place of those from plates.
        """
        only = None if slp is None else self.slp(slp)
        registry = self._get_registry(model) if model else self.registry
        return to_arviz(self, only, draws, seed, registry, coords or {}, dims or {})

    def save(self, path: str | os.PathLike[str], *, thin: bool = True) -> None:
        """Write one netCDF file for `upix.load`. An existing file is replaced atomically.

        With `thin`, draws that take over 10 MB are cut to about 1 / `tolerance`² in all, and long
        derived arrays are stored in single precision where the rounding is negligible.
        """
        slps = thin_slps(self.slps, self.settings["tolerance"]) if thin else self.slps
        save(replace(self, slps=slps, component_sets=self._component_sets), path)

    def _get_registry(self, model: Model | None) -> Registry:
        if model is not None:
            return Registry(model, self.settings["max_decisions"])
        if self.registry is None:
            raise ValueError("A loaded result does not hold its model. Pass the fitted model too.")
        return self.registry

    @cached_property
    def _component_sets(self) -> tuple[ComponentSet, ...]:
        if self.component_sets is not None or self.registry is None:
            return self.component_sets or ()
        return find_component_sets(self.slps, self.registry)

    @cached_property
    def _sorted_copy(self) -> Self:
        sets = self._component_sets
        return replace(self, slps=sort_slps(self.slps, sets), component_sets=sets)

    @property
    def _sorted(self) -> Self:
        return self._sorted_copy if self._component_sets else self

    def _sort_for_display(self, name: str) -> tuple[Self, str | None]:
        key = next((x.key_name for x in self._component_sets if x.covers(name)), None)
        return self._sorted if key else self, key

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def load(path: str | os.PathLike[str]) -> Result:
    """Read what `Result.save` wrote. Neither the model nor any plugin is needed.

    Raises:
        ValueError: The file is damaged, is not a result, or has a newer format.
    """
    return read_record(path, Result)
