"""Sets of components, such as a mixture's, and sorting them to undo label switching."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from upix.results.posterior import Component, Mixture, Weighted, make_name_error
from upix.sampling.draws import Draws
from upix.slp.space import Values


class Attribute(NamedTuple):
    """A variable with an entry for each component. In `pattern`, `*` matches a number."""

    pattern: str
    #: What indexes the components: an axis of each matching array, the "number" in the names, or
    #: the "value" of a variable that holds component labels.
    axis: int | Literal["number", "value"] = 0

    def find_names(self, values: Iterable[str]) -> list[str]:
        """Return the names that match, in the order of their numbers."""
        if "*" not in self.pattern:
            return [self.pattern] if self.pattern in values else []
        matches = ((_match_numbers(self.pattern, name), name) for name in values)
        return [name for _, name in sorted(x for x in matches if x[0] is not None)]

    def stack(self, values: Values) -> np.ndarray | None:
        """Return draws × components × any further axes, or None if `values` has no such array."""
        arrays = [values[name] for name in self.find_names(values)]
        if len({array.shape for array in arrays}) != 1 or self.axis == "value":
            return None
        if self.axis == "number":
            return np.stack(arrays, 1)
        return np.moveaxis(arrays[0], 1 + self.axis, 1) if arrays[0].ndim > 1 + self.axis else None

    def count_components(self, values: Values) -> int | None:
        return None if (stacked := self.stack(values)) is None else stacked.shape[1]

    def permute(self, values: Values, order: np.ndarray) -> Values:
        """Return the arrays that change if component `order[i, j]` becomes number j of draw i."""
        names, rows = self.find_names(values), np.arange(len(order))[:, None]
        if self.axis == "value":
            ranks = order.argsort(axis=1)
            return {name: _relabel(values[name], ranks) for name in names}
        if (stacked := self.stack(values)) is None or stacked.shape[1] != order.shape[1]:
            return {}
        if self.axis == "number":
            return dict(zip(names, np.moveaxis(stacked[rows, order], 1, 0), strict=True))
        axis = 1 + self.axis
        return {
            x: np.moveaxis(np.moveaxis(values[x], axis, 1)[rows, order], 1, axis) for x in names
        }


@dataclass(frozen=True)
class ComponentSet:
    """Attributes that are permuted together, and the one that orders the components."""

    attributes: tuple[Attribute, ...]
    key: Attribute
    #: The flat index of the element to sort by, if each component's `key` is an array.
    element: int = 0

    def permute(self, values: Values, order: np.ndarray) -> Values:
        """Return `values` with the components of each draw in its row of `order`."""
        for attribute in self.attributes:
            values = values | attribute.permute(values, order)
        return values

    def sort(self, draws: Draws) -> Draws:
        """Return `draws` with the components of each draw in ascending order of `key`."""
        keys = self.key.stack(draws.values)
        if keys is None or keys.shape[1] < 2:
            return draws
        if not 0 <= self.element < (size := math.prod(keys.shape[2:])):
            raise IndexError(
                f"element is {self.element}, but each {self.key.pattern!r} has {size}."
            )
        order = keys.reshape(*keys.shape[:2], -1)[..., self.element].argsort(axis=1, kind="stable")
        if (order == np.arange(order.shape[1])).all():
            return draws
        values = self.permute(draws.values, order)
        moved = {name for name in values if values[name] is not draws.values[name]}
        # Exact marginals are those of the unsorted variables.
        marginals, elements = (
            {name: pair for name, pair in exact.items() if name not in moved}
            for exact in (draws.marginals, draws.elements)
        )
        return Draws(values, draws.weights, draws.chains, marginals, elements)

    def covers(self, name: str) -> bool:
        """Return whether the variable `name` belongs to one of the attributes."""
        return any(attribute.find_names([name]) for attribute in self.attributes)

    @property
    def key_name(self) -> str:
        """The name of the sort key, for display."""
        return self.key.pattern + (f", element {self.element}" if self.element else "")

    def to_json(self) -> list[object]:
        """Return the set as plain lists."""
        return [self.attributes, self.key, self.element]

    @staticmethod
    def from_json(record: Sequence) -> ComponentSet:
        """The inverse of `to_json`."""
        attributes, key, element = record
        return ComponentSet(tuple(Attribute(*x) for x in attributes), Attribute(*key), element)


def sort_slps[C: Component](slps: Sequence[C], sets: Sequence[ComponentSet]) -> tuple[C, ...]:
    for component_set in sets:
        pairs = ((slp, component_set.sort(slp.posterior)) for slp in slps)
        slps = [slp if x is slp.posterior else replace(slp, posterior=x) for slp, x in pairs]
    return tuple(slps)


def list_attributes(values: Values) -> list[Attribute]:
    """Return each array axis and each series of numbered names in `values`."""
    series = dict.fromkeys(x for name in values for x in list_patterns(name))
    axes = [Attribute(name, axis) for name, x in values.items() for axis in range(x.ndim - 1)]
    return [*(Attribute(pattern, "number") for pattern in series), *axes]


@functools.lru_cache(maxsize=2**16)
def list_patterns(name: str) -> tuple[str, ...]:
    """Return `name` with `*` in place of each of its numbers in turn."""
    return tuple(f"{name[: x.start()]}*{name[x.end() :]}" for x in re.finditer("[0-9]+", name))


def select_components(
    mixture: Mixture[Any], known: Sequence[ComponentSet], name: str
) -> tuple[ComponentSet, bool]:
    """Return the set that has `name`, with that as its key, and whether it is among `known`.

    Otherwise it is made of all that is as long as `name` in every SLP.
    """
    candidates = resolve_attributes(mixture, name)
    for component_set in known:
        for key in component_set.attributes:
            if key.axis != "value" and key.pattern in [x.pattern for x in candidates]:
                return ComponentSet(component_set.attributes, key), True
    key, holders = candidates[0], [slp.posterior.values for slp in mixture.slps]
    counts = [(values, count) for values in holders if (count := key.count_components(values))]
    if not counts:
        raise ValueError(f"{name!r} is neither an array nor a series of numbered sites.")
    attributes = tuple(
        attribute
        for attribute in list_attributes(counts[0][0])
        if attribute.axis in (0, "number")
        and all(attribute.count_components(values) == count for values, count in counts)
    )
    return ComponentSet(attributes, key), False


def resolve_attributes(mixture: Mixture[Any], name: str) -> list[Attribute]:
    """Return what `name` may mean: an array, or a series given as `mu`, `mu_*` or `mu_0`."""
    if name in mixture.names:
        series = [Attribute(pattern, "number") for pattern in reversed(list_patterns(name))]
        is_array = mixture.holders(name)[0].posterior.values[name].ndim > 1
        return [Attribute(name), *series] if is_array or not series else series
    patterns = dict.fromkeys(x for known in mixture.names for x in list_patterns(known))
    for pattern in patterns:
        if name == pattern or name.rstrip("_") == pattern.replace("*", "").strip("_/.[]"):
            return [Attribute(pattern, "number")]
    raise make_name_error(name, [*mixture.names, *patterns])


def gather_components(
    sources: Sequence[tuple[Component, np.ndarray]], key: Attribute, others: Sequence[Attribute]
) -> tuple[Values, np.ndarray]:
    """Return a row for each component of the draws at the given indexes, and each draw's count.

    An attribute of `others` is left out unless every component has it in the same shape.
    """
    parts: dict[Attribute, list[np.ndarray]] = {x: [] for x in (key, *others) if x.axis != "value"}
    counts = []
    for slp, indexes in sources:
        values = slp.posterior.values
        count = key.count_components(values) or 0
        counts.append(np.full(len(indexes), count))
        for attribute in list(parts) if count else ():
            selected = {name: values[name][indexes] for name in attribute.find_names(values)}
            stacked = attribute.stack(selected)
            if stacked is None or stacked.shape[1] != count:
                del parts[attribute]
            else:
                parts[attribute].append(stacked.reshape(len(indexes) * count, *stacked.shape[2:]))
    attributes = {
        attribute.pattern: np.concatenate(arrays) if arrays else np.empty(0)
        for attribute, arrays in parts.items()
        if len({array.shape[1:] for array in arrays}) <= 1
    }
    if key.pattern not in attributes:
        raise ValueError(
            f"The components of {key.pattern!r} have different shapes in different SLPs."
        )
    return attributes, np.concatenate(counts)


def choose_key(attributes: Sequence[Attribute], draws: Draws) -> tuple[Attribute, int] | None:
    """Return the attribute and element whose order statistics are best separated."""
    indexes, weights = Weighted(np.arange(len(draws.weights)), draws.weights).thinned(2000)
    separations = {}
    for attribute in attributes:
        array = attribute.stack(
            {x: draws.values[x][indexes] for x in attribute.find_names(draws.values)}
        )
        if array is not None and array.dtype.kind in "fi":
            ordered = np.sort(array.reshape(*array.shape[:2], -1), axis=1)
            low, median, high = Weighted(ordered, weights).quantile([0.16, 0.5, 0.84])
            widths = (high - low)[1:] + (high - low)[:-1] + 1e-100
            scores = np.log(np.diff(median, axis=0) / widths + 1e-100).sum(0)
            separations[attribute, int(scores.argmax())] = scores.max()
    return max(separations, key=separations.__getitem__, default=None)


@functools.lru_cache(maxsize=2**16)
def _match_numbers(pattern: str, name: str) -> tuple[int, ...] | None:
    match = re.fullmatch("([0-9]+)".join(map(re.escape, pattern.split("*"))), name)
    return () if name == pattern else match and tuple(map(int, match.groups()))


def _relabel(labels: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    flat = labels.reshape(len(labels), math.prod(labels.shape[1:]))
    relabelled = np.take_along_axis(ranks, flat.clip(0, ranks.shape[1] - 1), 1)
    return relabelled.reshape(labels.shape).astype(labels.dtype)
