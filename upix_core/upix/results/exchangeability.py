"""Finding exchangeable components: variables whose joint permutation leaves the density equal."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from upix.errors import ModelError
from upix.graph import Program
from upix.results.components import (
    Attribute,
    ComponentSet,
    choose_key,
    list_attributes,
    list_patterns,
)
from upix.results.outputs import add_outputs
from upix.results.posterior import is_constant
from upix.results.record import SLPResult
from upix.results.scoring import evaluating_model, find_slp, sum_log_probs
from upix.sampling.draws import Draws
from upix.seeds import create_generator
from upix.slp.prior import draw_prior
from upix.slp.slp import SLP, Registry
from upix.slp.space import Values

# How many of the highest-weight SLPs are scanned for arrays, and how many of those are staged.
_MAX_SCANNED, _MAX_STAGED = 20, 3
# The most subsets of variables that are tested in an SLP, for each number of components.
_MAX_SUBSETS, _MAX_SUBSETS_WITH_EXTERNAL_CALLS = 63, 7


def find_component_sets(slps: Sequence[SLPResult], registry: Registry) -> tuple[ComponentSet, ...]:
    """Return the sets that one of the highest-weight SLPs shows, and no other of them refutes."""
    sources = [slp for slp in slps[:_MAX_SCANNED] if _has_repeated_entries(slp.posterior.values)]
    with evaluating_model():
        tests = [test for x in sources[:_MAX_STAGED] if (test := _create_test(x, registry))]
        found: list[ComponentSet] = []
        for test in tests:
            for latents in test.find_symmetries({x for known in found for x in known.attributes}):
                if all(other.is_symmetric(latents) for other in tests if other is not test):
                    key = choose_key(latents, test.draws)
                    attributes = (*latents, *test.find_equivariant_outputs(latents))
                    found += [ComponentSet(attributes, *key)] if key else []
        for test in tests:
            test.slp.release()
    return tuple(found)


def find_exchangeable_latents(slp: SLP, values: Values) -> list[tuple[Attribute, ...]]:
    """Return the sets of latents whose joint permutation keeps the density at two draws."""
    return list(
        _PermutationTest(slp, Draws(values, np.full(2, 0.5)), values).find_symmetries(set())
    )


def _has_repeated_entries(values: Values) -> bool:
    numbers = {name: x for name, x in values.items() if x.dtype.kind in "fi" and not is_constant(x)}
    series = Counter(pattern for name in numbers for pattern in list_patterns(name))
    sizes = (size for x in numbers.values() for size in x.shape[1:])
    return max([0, *series.values(), *sizes]) > 1


def _create_test(source: SLPResult, registry: Registry) -> _PermutationTest | None:
    draws = source.posterior
    indexes = np.resize(np.argsort(-draws.weights)[:2], 2)
    try:
        if not (slp := find_slp(registry, source)):
            return None
        names = [site.name for site in slp.latents]
        values = {name: draws.values[name][indexes] for name in names if name in draws.values}
        if len(values) < len(names):
            # A symmetry holds at every point, so prior draws stand in for what `keep` excluded.
            values = draw_prior(slp.latents, 2, create_generator(0)) | values
        return _PermutationTest(slp, draws, values)
    except ModelError:
        return None


class _PermutationTest:
    """Compares the log density at two draws with that after a transposition and after a cycle.

    These two generate all permutations.
    """

    def __init__(self, slp: SLP, draws: Draws, values: Values) -> None:
        self.slp, self.draws, self._values = slp, draws, values
        self._prior = Program([site.value for site in slp.latents], [sum_log_probs(slp.latents)])
        self._counts = {x: x.count_components(values) or 0 for x in list_attributes(values)}
        for site in slp.latents:
            low, high = site.bounds if site.is_discrete else (1, 0)
            if np.all(low == 0) and np.ptp(high) == 0 and np.max(high) < np.inf:
                pattern = re.sub("[0-9]+", "*", site.name)
                self._counts[Attribute(pattern, "value")] = int(np.max(high)) + 1
        self._expected: dict[Program, np.ndarray] = {}

    def find_symmetries(self, excluded: set[Attribute]) -> Iterator[tuple[Attribute, ...]]:
        """Yield disjoint minimal subsets of the latents that can be permuted together."""
        by_count = defaultdict(list)
        for attribute, count in self._counts.items():
            if count > 1 and attribute not in excluded:
                by_count[count].append(attribute)
        for candidates in by_count.values():
            used: set[Attribute] = set()
            is_expensive = self.slp.densities.likelihood.external_call_count > 0
            max_count = _MAX_SUBSETS_WITH_EXTERNAL_CALLS if is_expensive else _MAX_SUBSETS
            for subset in _list_subsets(candidates, max_count):
                if used.isdisjoint(subset) and self._has_key(subset) and self.is_symmetric(subset):
                    used.update(subset)
                    yield subset

    def is_symmetric(self, attributes: tuple[Attribute, ...]) -> bool:
        """Return whether the density is invariant, as it trivially is with under two components."""
        counts = {self._counts[x] for x in attributes if x in self._counts}
        if len(counts) != 1 or min(counts) < 2:
            return max(counts, default=0) < 2
        permuted = _permute(attributes, self._values, _create_orders(counts.pop()))
        try:
            # The prior comes first: the likelihood may be expensive, or undefined off the support.
            return self._is_invariant(self._prior, permuted) and self._is_invariant(
                self.slp.densities.likelihood, permuted
            )
        except ModelError:
            return False

    def find_equivariant_outputs(self, latents: tuple[Attribute, ...]) -> Iterator[Attribute]:
        """Yield the attributes of derived values that follow a permutation of `latents`."""
        order = _create_orders(self._counts[latents[0]])
        names = [output.name for output in self.slp.outputs]
        before, after = (
            add_outputs(self.slp, Draws(values, np.full(2, 0.5)), names).values
            for values in (self._values, _permute(latents, self._values, order))
        )
        before = {name: x for name, x in before.items() if x.dtype.kind != "U"}
        labels = [Attribute(name, "value") for name, x in before.items() if x.dtype.kind == "i"]
        by_pattern = defaultdict(list)
        for attribute in (*list_attributes(before), *labels):
            if attribute.axis == "value" or attribute.count_components(before) == order.shape[1]:
                by_pattern[attribute.pattern].append(attribute)
        for candidates in by_pattern.values():
            names = candidates[0].find_names(before)
            for subset in [(), *_list_subsets(candidates, _MAX_SUBSETS)]:
                permuted = _permute(subset, before, order)
                if all(np.allclose(permuted[x], after[x], 1e-7, 0, True) for x in names):
                    yield from subset
                    break

    def _has_key(self, attributes: Sequence[Attribute]) -> bool:
        """Flags and labels alone are not components, and equal entries would show no asymmetry."""
        arrays = (attribute.stack(self._values) for attribute in attributes)
        return any(
            x is not None and (x.dtype.kind == "f" or len(np.unique(x[0])) == x[0].size > 2)
            for x in arrays
        )

    def _is_invariant(self, program: Program, permuted: Values) -> bool:
        def evaluate(values: Values) -> np.ndarray:
            return program(*(values[site.name] for site in self.slp.latents))[0]

        if program not in self._expected:
            self._expected[program] = evaluate(self._values)
        expected = self._expected[program]
        return bool(np.isfinite(expected).all()) and np.allclose(
            evaluate(permuted), expected, rtol=1e-10, atol=1e-7
        )


def _create_orders(count: int) -> np.ndarray:
    return np.array([[1, 0, *range(2, count)], [*range(1, count), 0]])


def _permute(attributes: tuple[Attribute, ...], values: Values, order: np.ndarray) -> Values:
    return ComponentSet(attributes, Attribute("")).permute(values, order)


def _list_subsets(items: Sequence[Attribute], max_count: int) -> list[tuple[Attribute, ...]]:
    """Return at most `max_count` subsets, smallest first. Middle sizes are left out first."""
    sizes = sorted(range(len(items), 0, -1), key=lambda size: min(size, len(items) + 1 - size))
    subsets = (x for size in sizes for x in itertools.combinations(items, size))
    return sorted(itertools.islice(subsets, max_count), key=len)
