"""Plots of a result. Each function returns its matplotlib figure."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from upix.results.histograms import Bins, select_elements
from upix.results.labels import abbreviate
from upix.results.posterior import Component, Mixture, Weighted
from upix.results.record import RunRecord
from upix.results.tables import pluralize, truncate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_GREY, _DARK = "0.65", "0.25"
_MIN_WEIGHT = 5e-4
_MAX_INTERVALS, _MAX_TRACES, _MAX_CHAINS, _MAX_STEPS = 30, 6, 8, 2000


def plot_histogram_by_slp(
    result: Mixture[Any], name: str, *, index: Any = None, max_slps: int = 7, bins: int = 60
) -> Figure:
    """Plot a weighted histogram of `name` per SLP, beside its weight, and their mixture below.

    Args:
        result: A result, a prediction or a simulation.
        name: A site, a `deterministic` or "return". All elements of an array are counted.
        index: Counts only this element of an array.
        max_slps: How many of the highest-weight SLPs get a row. The others are merged in one, as
            are those with under 0.05% of the weight.
        bins: The number of bins, unless the values are a few integers.
    """
    result, key = result._sort_for_display(name)
    holders = result.holders(name)
    # SLPs of negligible weight have few effective draws, so their histograms would be noise.
    cutoff = _MIN_WEIGHT * result.exists(name)
    count = sum(slp.weight >= cutoff for slp in holders[:max_slps]) or min(max_slps, len(holders))
    count += len(holders) == count + 1
    # Sort by path, so that k=2 follows k=1.
    rows = [[slp] for slp in sorted(holders[:count], key=lambda slp: slp.path)]
    rows += [holders[count:]] if holders[count:] else []
    histograms = [select_elements(result.by_shape(name, row), index) for row in rows]
    combined = _require_elements(result, name, index)
    shared = Bins.fit([combined, *histograms[:count]], bins)

    figure, grid = make_figure(
        1.2 + 0.62 * (len(rows) + 1.6),
        nrows=len(rows) + 1,
        ncols=2,
        sharex="col",
        width_ratios=(5, 1.2),
        height_ratios=[1] * len(rows) + [1.6],
    )
    max_weight = max(sum(slp.weight for slp in row) for row in rows)
    labels = abbreviate([row[0].label for row in rows[:count]], 60)
    labels.append(f"{len(rows[-1]):,} other SLPs")
    for (left, right), row, label, histogram in zip(grid, rows, labels, histograms, strict=False):
        shared.draw(left, histogram, None if len(row) == 1 else _GREY)
        _label_row(left, label)
        _draw_weight(right, row, max_weight)
    left, right = grid[-1]
    shared.draw(left, combined, _DARK)
    _label_row(left, "all SLPs")
    left.set_xlabel(format_title(result, name, index, key), parse_math=False)
    right.axis("off")
    grid[0, 1].set_title("weight", loc="left", fontsize="medium")
    return figure


def plot_variable(result: Mixture[Any], name: str, index: Any) -> Figure:
    result, key = result._sort_for_display(name)
    groups = _require_elements(result, name, index)
    figure, ((axes,),) = make_figure(3.6)
    title = format_title(result, name, index, key)
    if len(groups) == 1 and groups[0].values.shape[1] > 1 and not groups[0].is_text:
        _draw_intervals(axes, groups[0])
        axes.set_ylabel(title, parse_math=False)
    else:
        bins = Bins.fit([groups], 60)
        bins.draw(axes, groups, "C0")
        axes.set_xlabel(title, parse_math=False)
        axes.set_ylabel("probability" if bins.discrete else "density")
    return figure


def plot_weights(result: Mixture[Any], max_slps: int) -> Figure:
    shown, rest = result.slps[:max_slps], result.slps[max_slps:]
    weights, errors = np.array([(slp.weight, slp.weight_se) for slp in shown]).T
    figure, ((axes,),) = make_figure(1.0 + 0.26 * len(shown))
    axes.barh(range(len(shown)), weights, xerr=2 * errors, ecolor=_DARK)
    labels = abbreviate([slp.label for slp in shown], 56)
    axes.set_yticks(range(len(shown)), labels, parse_math=False, fontsize="small")
    title = "weight ± 2 standard errors"
    if rest:
        title += f"\n{pluralize(len(rest), 'other SLP')}: {_sum_weights(rest)[0]:.2g} in all"
    axes.set(xlabel=title, xlim=(0, None), ylim=(len(shown) - 0.4, -0.6))
    return figure


def plot_trace(slp: Component, name: str, index: Any) -> Figure:
    chains = slp.posterior.chains
    slp.by_shape(name)
    if not chains:
        raise ValueError(
            f"The draws of {slp.label!r} are weighted particles and have no trace. "
            'Infer with method="mcmc" to get chains.'
        )
    values = slp.posterior.values[name]
    values = values.reshape(chains, -1, *values.shape[1:])[:_MAX_CHAINS]
    return _draw_chains(values, chains, name, index, truncate(slp.label, 60))


def plot_moving_chains(
    result: RunRecord, slps: Sequence[Component], name: str, index: Any
) -> Figure:
    """Plot the draws in `slps` at their steps. An array is padded to its largest shape."""
    ranks, shown = result.slp_ranks, set(slps)
    assert ranks is not None
    slps[0].by_shape(name)
    arrays = {x: x.posterior.values[name] for x in slps}
    if any(array.dtype.kind == "U" for array in arrays.values()):
        raise TypeError(f"{name!r} is not a number. Ask for its pmf({name!r}).")
    shapes = [x.shape[1:] for x in arrays.values() if x.ndim == arrays[slps[0]].ndim]
    shape, visible = tuple(map(max, zip(*shapes, strict=True))), ranks[:_MAX_CHAINS].ravel()
    values, order = np.full((visible.size, *shape), np.nan), np.argsort(visible, kind="stable")
    ends = np.cumsum(np.bincount(visible, minlength=len(result.slps)))
    for slp, steps in zip(result.slps, np.split(order, ends[:-1]), strict=True):
        if steps.size and slp in shown and (array := arrays[slp]).ndim == values.ndim:
            key: tuple[np.ndarray | slice, ...] = (steps, *map(slice, array.shape[1:]))
            values[key] = array[: steps.size]
    title = truncate(slps[0].label, 60) if len(slps) == 1 else pluralize(len(slps), "SLP")
    values = values.reshape(visible.size // ranks.shape[1], ranks.shape[1], *shape)
    return _draw_chains(values, len(ranks), name, index, title)


def _draw_chains(values: np.ndarray, chain_count: int, name: str, index: Any, title: str) -> Figure:
    indices: list[Any] = list(itertools.islice(np.ndindex(values.shape[2:]), _MAX_TRACES))
    indices = indices if index is None else [np.index_exp[index]]
    steps = np.arange(0, values.shape[1], math.ceil(values.shape[1] / _MAX_STEPS))
    figure, grid = make_figure(1.2 + 1.2 * len(indices), nrows=len(indices), sharex=True)
    for (axes,), element in zip(grid, indices, strict=True):
        axes.plot(steps, values[:, steps][..., *element].T, linewidth=0.5, alpha=0.7)
        axes.set_ylabel(name + (str(list(element)) if element else ""), parse_math=False)
        axes.margins(x=0)
    title = f"{title}: {len(values)} of {chain_count} chains"
    grid[0, 0].set_title(title, loc="left", fontsize="medium", parse_math=False)
    grid[-1, 0].set_xlabel("draw")
    return figure


def plot_error(result: RunRecord) -> Figure:
    seconds, slps, errors, log_evidences, log_errors = np.array(result.history).T
    tolerance = result.settings["tolerance"]
    has_evidence = result.log_evidence is not None
    figure, grid = make_figure(3.6 + 1.4 * has_evidence, nrows=2 + has_evidence, sharex=True)
    top, bottom = grid[0, 0], grid[-1, 0]
    top.axhline(tolerance, color=_GREY, linestyle="--", label="tolerance")
    top.plot(seconds, errors, "o-", markersize=3)
    # Linear near zero, which an exact answer reaches.
    top.set_yscale("symlog", linthresh=tolerance, linscale=0.4)
    top.set(ylabel="standard error", ylim=(0, 1.5 * max(tolerance, errors.max())))
    ticks = [tolerance * multiple for multiple in (0, 1, 3, 10, 30, 100)]
    top.set_yticks([tick for tick in ticks if tick < top.get_ylim()[1]])
    top.yaxis.set_major_formatter("{x:g}")
    top.legend(frameon=False)
    if has_evidence:
        rows = np.isfinite(log_evidences)
        points = seconds[rows], log_evidences[rows], 2 * log_errors[rows]
        grid[1, 0].errorbar(*points, fmt="o-", markersize=3)
        grid[1, 0].set_ylabel("log Z ± 2 errors")
        grid[1, 0].ticklabel_format(axis="y", useOffset=False)
    bottom.step(seconds, slps, "o-", where="post", markersize=3)
    bottom.set(xlabel="seconds", ylabel="SLPs opened", xlim=(0, None), ylim=(0, 1.1 * slps.max()))
    bottom.locator_params("y", integer=True)
    return figure


def make_figure(height: float, width: float = 7.5, **grid: Any) -> tuple[Figure, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib, from the extra upix[plot].") from error

    size = width, height
    figure, axes = pyplot.subplots(figsize=size, layout="constrained", squeeze=False, **grid)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _require_elements(result: Mixture[Any], name: str, index: Any) -> list[Weighted]:
    if groups := select_elements(result.by_shape(name), index):
        return groups
    raise IndexError(f"{name!r} has no element{'s' if index is None else f' at {index}'}.")


def format_title(result: Mixture[Any], name: str, index: Any, key: str | None = None) -> str:
    title = name if index is None else f"{name}[{str(index).strip('()')}]"
    if key:
        title += " (sorted)" if key == name else f" (sorted by {key})"
    exists = result.exists(name)
    return title if exists > 0.9995 else f"{title}, where it exists (probability {exists:.3g})"


def _sum_weights(row: Sequence[Component]) -> tuple[float, float]:
    """Return the total weight and its error, which is NaN for several SLPs without covariances."""
    return sum(slp.weight for slp in row), row[0].weight_se if len(row) == 1 else math.nan


def _label_row(axes: Axes, label: str) -> None:
    text = textwrap.fill(label, 28, max_lines=3, placeholder=" …")
    axes.set_ylabel(text, rotation=0, ha="right", va="center", fontsize="small", parse_math=False)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)


def _draw_weight(axes: Axes, row: Sequence[Component], max_weight: float) -> None:
    weight, error = _sum_weights(row)
    axes.barh(0, weight, 0.3, xerr=2 * error, color=_GREY, ecolor=_DARK)
    text = f"{weight:.3f}" if weight >= 0.001 else f"{weight:.1g}"
    text += f" ± {error:.3f}" if weight >= 0.001 and error >= 0.0005 else ""
    axes.text(0, 0.22, text, fontsize="small", va="bottom")
    axes.set(xlim=(0, 1.1 * max_weight or 1), ylim=(-0.5, 0.7))
    axes.axis("off")


def _draw_intervals(axes: Axes, group: Weighted) -> None:
    numbers = Weighted(group.values.astype(float), group.weights)
    indices = np.arange(numbers.values.shape[1])
    lowest, low, median, high, highest = numbers.quantile([0.05, 0.25, 0.5, 0.75, 0.95])
    if np.isin(numbers.values, (0, 1)).all():
        axes.bar(indices, np.average(numbers.values, 0, numbers.weights))
        axes.set_xlabel("element: the probability that it is 1")
    else:
        if len(indices) <= _MAX_INTERVALS:
            axes.vlines(indices, lowest, highest, linewidth=1)
            axes.vlines(indices, low, high, linewidth=4)
            axes.plot(indices, median, "o", color="C0", markerfacecolor="white", markersize=4)
        else:
            axes.fill_between(indices, lowest, highest, color="C0", alpha=0.2, linewidth=0)
            axes.fill_between(indices, low, high, color="C0", alpha=0.35, linewidth=0)
            axes.plot(indices, median, color="C0")
        axes.set_xlabel("element: median, 50% and 90% intervals")
    axes.locator_params("x", integer=True)
