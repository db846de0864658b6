"""Finding the counts of a model, and the arrays and numbered sites that grow with each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upix.api import SLP, Registry, create_generator, run_cache, run_with_values
from upix_jumps.tempered.layout import Key

_LAST_NUMBER = re.compile(r"(.*?)(\d+)(\D*)", re.DOTALL)
_MAX_COUNT_SITES = 8


class Rule(NamedTuple):
    """Something has `offset` more components than the value of the site named `site`."""

    site: str
    offset: int
    #: For an array, the axis along which it grows. For numbered sites, the first number.
    origin: int


@dataclass(frozen=True)
class Growth:
    """Rules by the name of an array, and by the pattern of numbered names."""

    arrays: Mapping[str, Rule] = field(default_factory=dict)
    patterns: Mapping[str, Rule] = field(default_factory=dict)

    @property
    def counts(self) -> list[str]:
        rules = (*self.arrays.values(), *self.patterns.values())
        return list(dict.fromkeys(rule.site for rule in rules))

    def locate(self, name: str, index: tuple[int, ...]) -> tuple[Key, int, Rule | None]:
        """Return the field and slot of an element of the site `name`, and the rule that applies."""
        if (rule := self.arrays.get(name)) and rule.origin < len(index):
            others = index[: rule.origin] + index[rule.origin + 1 :]
            return (name, "component", *others), index[rule.origin], rule
        pattern, number = _split_number(name)
        if (rule := self.patterns.get(pattern)) and number >= rule.origin:
            return (pattern, "number", *index), number - rule.origin, rule
        return (name, *index), 0, None


@run_cache(256)
def find_growth(slp: SLP) -> Growth:
    """Compare the SLPs at two successive values of each integer that `slp` has pinned.

    A rule that holds only there leaves the moves valid. One with too few slots ends in replay.
    """
    arrays: dict[str, Rule] = {}
    patterns: dict[str, Rule] = {}
    # A search of the run's own registry must not depend on which process has been here.
    registry, rng = _get_private_registry(slp.registry), create_generator(slp.digest)
    for site in [site for site in slp.sites if site.role == "pinned"][:_MAX_COUNT_SITES]:
        own_pattern, (low, high) = _split_number(site.name)[0], map(float, site.bounds)
        if own_pattern in patterns or (low, high) == (0, 1):
            continue
        # The smallest values may lack sites, and large ones take longer to stage.
        value = int(min(max(low, min(site.value.value - 2, 0)) + 2, high - 1))
        smaller, larger = (
            _get_shapes(run_with_values(registry, slp.pinned | {site.name: x}, rng)[0])
            for x in (value, value + 1)
        )
        for name in sorted(smaller.keys() & larger.keys()):
            if len(smaller[name]) == len(larger[name]):
                change = np.subtract(larger[name], smaller[name])
                if np.abs(change).sum() == change.sum() == 1:
                    axis = int(change.argmax())
                    arrays.setdefault(name, Rule(site.name, smaller[name][axis] - value, axis))
        before, after = _group_numbers(smaller), _group_numbers(larger)
        for pattern in sorted(before.keys() & after.keys() - {own_pattern}):
            first, length = min(before[pattern]), len(before[pattern])
            if after[pattern] == set(range(first, first + length + 1)):
                patterns.setdefault(pattern, Rule(site.name, length - value, first))
    return Growth(arrays, patterns)


@run_cache(1)
def _get_private_registry(registry: Registry) -> Registry:
    return Registry(registry.model, *registry.options)


def _get_shapes(slp: SLP) -> dict[str, tuple[int, ...]]:
    return {site.name: site.value.shape for site in slp.sites if site.role in ("latent", "pinned")}


def _split_number(name: str) -> tuple[str, int]:
    """Return `name` with a placeholder for its last number, and that number or -1."""
    match = _LAST_NUMBER.fullmatch(name)
    return (f"{match[1]}\0{match[3]}", int(match[2])) if match else (name, -1)


def _group_numbers(names: Iterable[str]) -> dict[str, set[int]]:
    numbers: dict[str, set[int]] = {}
    for pattern, number in map(_split_number, names):
        numbers.setdefault(pattern, set()).add(number)
    return numbers
