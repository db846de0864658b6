"""Plots of curves, fields, components and pairs of variables. Each returns its figure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from upix.results.histograms import Bins
from upix.results.plots import format_title, make_figure
from upix.results.posterior import Component, Mixture, Weighted, is_constant
from upix.results.tables import truncate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_BAND_DRAWS, _MAX_CORNER_DRAWS, _MAX_CORNER_SIZE = 4000, 50_000, 12


def plot_band(
    mixture: Mixture[Any],
    name: str,
    x: Any,
    data: Any,
    levels: Sequence[float],
    vertical: bool,
    axes: Axes | None,
) -> Figure:
    sample = _get_array(mixture, name, 1)
    x = _get_coordinates("x", x, sample.values.shape[1])
    if not all(0 < level < 1 for level in levels):
        raise ValueError(f"levels must lie between 0 and 1, not {levels!r}")
    if data is not None:
        data = [np.asarray(part) for part in (data if isinstance(data, tuple) else (x, data))]
        if len(data) not in (2, 3) or data[0].shape != data[1].shape:
            raise ValueError("data must be y of the length of x, or (x, y) or (x, y, y_error).")
    sample = sample.thinned(_MAX_BAND_DRAWS) if sample.weights.ndim == 1 else sample
    order, levels = np.argsort(x, kind="stable"), sorted(levels, reverse=True)
    probs = [0.5, *((1 + sign * level) / 2 for level in levels for sign in (-1, 1))]
    median, *bounds = sample.quantile(probs)[:, order]
    figure, axes = _get_axes(axes, *((5.0, 4.5) if vertical else (3.6,)))
    step, fill = (-1, axes.fill_betweenx) if vertical else (1, axes.fill_between)
    for rank, (level, band) in enumerate(zip(levels, itertools.batched(bounds, 2), strict=True)):
        shade = _blend_with_white("C0", 0.5 * (rank + 1) / len(levels))
        fill(x[order], *band, color=shade, linewidth=0, label=f"{100 * level:g}%")
    axes.plot(*(x[order], median)[::step], color="C0", linewidth=1.2, label="median")
    if data is not None:
        errors = {"xerr" if vertical else "yerr": data[2]} if len(data) == 3 else {}
        style: dict[str, Any] = {
            "fmt": ".",
            "color": "0.15",
            "markersize": 3,
            "elinewidth": 0.6,
            "label": "data",
        }
        data_x, data_y = data[:2][::step]
        axes.errorbar(data_x, data_y, **errors, **style)
    title = format_title(mixture, name, None)
    (axes.set_xlabel if vertical else axes.set_ylabel)(title, parse_math=False)
    axes.margins(x=None if vertical else 0, y=0 if vertical else None)
    axes.yaxis.set_inverted(vertical)
    axes.legend(frameon=False, fontsize="small")
    return figure


def plot_field(mixture: Mixture[Any], name: str, x: Any, y: Any) -> Figure:
    row_count, column_count = _get_array(mixture, name, 2).values.shape[1:]
    x, y = _get_coordinates("x", x, column_count), _get_coordinates("y", y, row_count)
    figure, (panels,) = make_figure(3.2, ncols=2, sharex=True, sharey=True)
    maps = ("mean", mixture.mean(name), "viridis"), ("sd", mixture.sd(name), "magma")
    for axes, (statistic, values, colours) in zip(panels, maps, strict=True):
        mesh = axes.pcolormesh(x, y, values, cmap=colours, shading="nearest", rasterized=True)
        axes.set_title(f"{statistic} of {name}", fontsize="medium", parse_math=False)
        figure.colorbar(mesh, ax=axes)
    return figure


def plot_inclusion(
    probs: Mapping[str, float], labels: Sequence[str] | None, axes: Axes | None
) -> Figure:
    labels = list(probs if labels is None else labels)
    if len(labels) != len(probs):
        raise ValueError(f"labels has {len(labels)} entries, for {len(probs)} probabilities.")
    figure, axes = _get_axes(axes, min(1.0 + 0.22 * len(probs), 40.0))
    bars = axes.barh(range(len(probs)), list(probs.values()))
    axes.bar_label(bars, fmt="{:.2f}", padding=3, fontsize="small")
    texts = [truncate(str(label), 40) for label in labels]
    axes.set_yticks(range(len(probs)), texts, parse_math=False, fontsize="small")
    axes.set(xlabel="inclusion probability", xlim=(0, 1), ylim=(len(probs) - 0.4, -0.6))
    return figure


def plot_intensity(
    positions: np.ndarray, draw_count: int, name: str, bins: Any, log: bool, axes: Axes | None
) -> Figure:
    """`positions` has a row for each component of `draw_count` equally weighted draws."""
    size = math.prod(positions.shape[1:])
    if not len(positions) or size > 2 or positions.dtype.kind not in "fiu":
        raise ValueError(
            f"{name!r} must have components, each with one or two numeric coordinates."
        )
    if log and (size > 1 or positions.min() <= 0):
        raise ValueError(f"log=True needs positive scalar positions, which {name!r} does not have.")
    figure, axes = _get_axes(axes, *((3.2,) if size == 1 else (4.5, 5.8)))
    if size == 2:
        x_positions, y_positions = positions.reshape(-1, 2).T
        cell_counts, x, y = np.histogram2d(x_positions, y_positions, 80 if bins is None else bins)
        intensity = cell_counts / draw_count / np.outer(np.diff(x), np.diff(y))
        mesh = axes.pcolormesh(x, y, intensity.T, cmap="Blues", norm="asinh", rasterized=True)
        figure.colorbar(mesh, ax=axes, label="components per unit area")
        axes.set_xlabel(f"{name}[0]", parse_math=False)
        axes.set_ylabel(f"{name}[1]", parse_math=False)
        return figure
    if bins is None and positions.dtype.kind != "f" and not log and np.ptp(positions) < 1000:
        bins = np.arange(positions.min() - 0.5, positions.max() + 1)
    bins = 200 if bins is None else np.log10(bins) if log and np.ndim(bins) else bins
    counts, edges = np.histogram(np.log10(positions) if log else positions, bins)
    axes.stairs(counts / draw_count / np.diff(edges), 10**edges if log else edges, fill=True)
    axes.set(
        xscale="log" if log else "linear", ylabel=f"components per {'decade' if log else 'unit'}"
    )
    axes.set_xlabel(name, parse_math=False)
    return figure


def plot_corner(source: Component, names: Sequence[str] | None, key: str) -> Figure:
    columns, weights = _select_columns(source, names)
    size = len(columns)
    side = max(3.0, 0.8 + min(1.6, 11 / size) * size)
    figure, grid = make_figure(side, side, nrows=size, ncols=size, sharex="col")
    effective_size = min(1 / (weights**2).sum(), len(weights))
    bin_count = int(np.clip(2 * effective_size ** (1 / 3), 10, 40))
    samples = [[Weighted(column[:, None], weights)] for column in columns.values()]
    bins, arrays = [Bins.fit([sample], bin_count) for sample in samples], list(columns.values())
    for (row, column), axes in np.ndenumerate(grid):
        axes.set_visible(column <= row)
        axes.tick_params(labelsize="x-small", labelleft=column == 0 < row)
        axes.tick_params("x", labelrotation=45)
        axes.locator_params(nbins=3)
        axes.ticklabel_format(useOffset=False)
        if column == row:
            bins[row].draw(axes, samples[row], "C0")
            axes.set_yticks([])
            axes.spines["left"].set_visible(False)
        elif column < row:
            edges = bins[column].edges, bins[row].edges
            _draw_regions(
                axes, *np.histogram2d(arrays[column], arrays[row], edges, weights=weights)
            )
    for index, label in enumerate(columns):
        grid[-1, index].set_xlabel(label, fontsize="small", parse_math=False)
        grid[index, 0].set_ylabel(label if index else "", fontsize="small", parse_math=False)
    figure.align_labels()
    title = truncate(source.label, 50) + (f", sorted by {key}" if key else "")
    figure.suptitle(title, fontsize="medium", parse_math=False)
    return figure


def _select_columns(
    source: Component, names: Sequence[str] | None
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    values, weights = source.posterior.values, source.posterior.weights
    for name in names or ():
        source.elementwise(name)
    varying = (x for x, y in values.items() if y.dtype.kind == "f" and not is_constant(y))
    indexes, weights = Weighted(np.arange(len(weights)), weights).thinned(_MAX_CORNER_DRAWS)
    columns = {
        f"{name}[{','.join(map(str, index))}]" if index else name: 1.0
        * values[name][indexes, *index]
        for name in names or (x for x in varying if values[x][0].size <= _MAX_CORNER_SIZE)
        for index in itertools.islice(np.ndindex(values[name].shape[1:]), _MAX_CORNER_SIZE + 1)
    }
    if not columns or (names and len(columns) > _MAX_CORNER_SIZE):
        raise ValueError(f"names must have between 1 and {_MAX_CORNER_SIZE} elements in all.")
    return dict(itertools.islice(columns.items(), _MAX_CORNER_SIZE)), weights


def _draw_regions(axes: Axes, masses: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    """Fill the highest-density regions with 90% and 50% of a smoothed histogram's `masses`."""
    from scipy import ndimage

    density = ndimage.gaussian_filter(masses, 1.0)
    ranked = np.sort(density, axis=None)[::-1]
    ranks = np.searchsorted(np.cumsum(masses.ravel()[np.argsort(-density, axis=None)]), [0.9, 0.5])
    outer, inner = ranked[ranks.clip(max=len(ranked) - 1)]
    centres = (np.r_[edges[0], (edges[1:] + edges[:-1]) / 2, edges[-1]] for edges in (x, y))
    levels = [outer * (1 - 1e-9) - 1e-300, inner, 2 * ranked[0] + 1e-300]
    shades = [_blend_with_white("C0", fraction) for fraction in (0.35, 0.85)]
    axes.contourf(*centres, np.pad(density, 1, "edge").T, levels, colors=shades)
    axes.set_ylim(y[0], y[-1])


def _blend_with_white(colour: str, fraction: float) -> tuple[float, ...]:
    from matplotlib.colors import to_rgb

    return tuple(1 - fraction * (1 - channel) for channel in to_rgb(colour))


def _get_axes(axes: Axes | None, *size: float) -> tuple[Any, Axes]:
    """Return `axes` with its figure, or a new figure of `size`: the height, then the width."""
    if axes is not None:
        return axes.figure, axes
    figure, ((created,),) = make_figure(*size)
    return figure, created


def _get_array(mixture: Mixture[Any], name: str, ndim: int) -> Weighted:
    shapes = sorted({slp.posterior.values[name].shape[1:] for slp in mixture.holders(name)})
    if len(shapes) > 1 or len(shapes[0]) != ndim:
        raise ValueError(
            f"{name!r} must be a {'vector' if ndim == 1 else 'matrix'} of one shape in all SLPs, "
            f"but has {shapes[:4]}. Keep its values on a fixed grid with `deterministic`."
        )
    return mixture.elementwise(name)


def _get_coordinates(parameter: str, coordinates: Any, size: int) -> np.ndarray:
    array = np.arange(size) if coordinates is None else np.asarray(coordinates)
    if array.shape != (size,):
        raise ValueError(f"{parameter} must have shape ({size},), not {array.shape}.")
    return array
