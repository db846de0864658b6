"""The plots that results, predictions and simulations have as methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from upix.results.figures import plot_band, plot_field, plot_inclusion
from upix.results.plots import plot_variable, plot_weights
from upix.results.posterior import Component, Mixture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class PlottableMixture[C: Component](Mixture[C]):
    """A `Mixture` with plotting methods."""

    def plot(self, name: str, index: Any = None) -> Figure:
        """Plot the variable `name` over all SLPs, or its element at `index`.

        Scalars get a histogram, and vectors get credible intervals. An array whose shape differs
        between SLPs gets a histogram of all its elements.
        """
        return plot_variable(self, name, index)

    def plot_band(
        self,
        name: str,
        x: Any = None,
        *,
        data: Any = None,
        levels: Sequence[float] = (0.5, 0.9),
        vertical: bool = False,
        axes: Axes | None = None,
    ) -> Figure:
        """Plot the median and pointwise credible bands of the curve `name`, over all SLPs.

        Args:
            name: A vector of the same length in every SLP.
            x: The abscissa of each element. By default its index.
            data: Points to draw: `y` at `x`, or a tuple `(x, y)` or `(x, y, y_error)`.
            levels: The probability inside each band.
            vertical: Whether `x` runs downwards, as depth does.
            axes: The matplotlib axes to draw on, in place of a new figure.
        """
        return plot_band(self, name, x, data, levels, vertical, axes)

    def plot_field(self, name: str, x: Any = None, y: Any = None) -> Figure:
        """Plot maps of the mean and sd of matrix `name`, with rows at `y` and columns at `x`."""
        return plot_field(self, name, x, y)

    def plot_inclusion(
        self,
        names: str | Sequence[str],
        labels: Sequence[str] | None = None,
        axes: Axes | None = None,
    ) -> Figure:
        """Plot `compute_inclusion(names)` as bars, with `labels` in place of the names."""
        return plot_inclusion(self.compute_inclusion(names), labels, axes)

    def plot_weights(self, max_slps: int = 20) -> Figure:
        """Plot the `max_slps` highest SLP weights, with bars of two standard errors."""
        return plot_weights(self, max_slps)
