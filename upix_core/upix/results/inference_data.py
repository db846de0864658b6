"""A result as the `xarray.DataTree` that ArviZ reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from upix.replay.predictive_run import prefers_replay
from upix.results.model_groups import Sources, compute_model_groups, find_plates
from upix.results.posterior import suggest_name
from upix.results.record import RunRecord, SLPResult
from upix.results.runs import check_draw_count
from upix.results.scoring import evaluating_model
from upix.seeds import convert_seed, create_generator
from upix.slp.slp import Registry
from upix.slp.space import Values

if TYPE_CHECKING:
    from xarray import DataTree

_MIN_DRAWS, _MAX_DRAWS = 100, 4000


def to_arviz(
    result: RunRecord,
    only: SLPResult | None,
    draws: int | None,
    seed: int | jax.Array,
    registry: Registry | None,
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
) -> DataTree:
    try:
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs xarray, from the extra upix[arviz].") from error

    part = result if only is None else replace(result, slps=(replace(only, weight=1.0),))
    sources, order = _select_draws(part, draws, rng := create_generator(*convert_seed(seed)))
    values = {
        name: np.concatenate([slp.posterior.values[name][indices] for slp, indices in sources])
        for name in part.names
        if _is_shared(part, name)
    }
    # ArviZ takes quantiles of all that is in the posterior group.
    texts = {name: x for name, x in values.items() if x.dtype.kind == "U"}
    numbers = {k: x + 0 if x.dtype == bool else x for k, x in values.items() if k not in texts}
    labels = np.repeat([slp.label for slp, _ in sources], [len(indices) for _, indices in sources])
    groups, plates = {"posterior": numbers, "sample_stats": texts | {"slp": labels}}, {}
    if registry:
        unstaged_count = sum(not registry.is_staged(source.path) for source, _ in sources)
        with evaluating_model():
            is_replayed = prefers_replay(unstaged_count, order.size)
            groups |= compute_model_groups(registry, sources, is_replayed, rng)
            plates = find_plates(registry, sources[0][0], sources[0][1][0])
    data = groups.pop("observed_data", {})
    shapes = {name: x.shape[1:] for name, x in values.items()}
    shapes |= {name: x.shape for name, x in data.items()}
    dimensions = _name_dimensions(shapes, plates, dims)
    _check_coords(coords, dimensions)

    def make_dataset(arrays: Values, leading: tuple[str, ...]) -> Any:
        variables = {}
        for name, sanitized in zip(arrays, _sanitize_names(list(arrays)), strict=True):
            array = arrays[name][order] if leading else arrays[name]
            known, shape = dimensions.get(name, []), array.shape[len(leading) :]
            # A log likelihood lacks the event axes of its data, and any rows that are masked.
            is_aligned = tuple(size for _, size in known[: len(shape)]) == shape
            names = [axis for axis, _ in known[: len(shape)]] if is_aligned else [None] * len(shape)
            stem = sanitized if is_aligned or not known else f"{sanitized}_term"
            axes = [axis or f"{stem}_dim_{index}" for index, axis in enumerate(names)]
            variables[sanitized] = ([*leading, *axes], array)
        dataset = xarray.Dataset(variables, attrs={"inference_library": "upix"})
        sizes = [(str(axis), size) for axis, size in dataset.sizes.items()]
        return dataset.assign_coords({x: np.asarray(coords.get(x, np.arange(n))) for x, n in sizes})

    datasets = {name: make_dataset(x, ("chain", "draw")) for name, x in groups.items() if x}
    datasets |= {"observed_data": make_dataset(data, ())} if data else {}
    return xarray.DataTree.from_dict(datasets)


def _name_dimensions(
    shapes: Mapping[str, tuple[int, ...]],
    plates: Mapping[str, Sequence[tuple[str, int, int]]],
    dims: Mapping[str, Sequence[str]],
) -> dict[str, list[tuple[str | None, int]]]:
    """Return the name, if it has one, and the size of each axis of each variable."""
    names: dict[str, list[str | None]] = {name: [None] * len(x) for name, x in shapes.items()}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        for plate, size, axis in plates.get(name, ()):
            # A deterministic may have further axes after those of its plates.
            matches = [index for index in range(-len(shape), 0) if shape[index] == size]
            matches = [axis] if axis in matches else matches
            is_free = plate not in (*shapes, "chain", "draw") and "/" not in plate
            if len(matches) == 1 and is_free and sizes.setdefault(plate, size) == size:
                names[name][matches[0]] = plate
    for name, axes in dims.items():
        if name not in shapes:
            raise ValueError(
                f"dims names {name!r}, which is not exported. {suggest_name(name, shapes)}"
            )
        names[name] = [axes] if isinstance(axes, str) else list(axes)
        if len(names[name]) != len(shapes[name]):
            raise ValueError(f"dims[{name!r}] must name each axis of shape {shapes[name]}.")
    return {name: list(zip(names[name], shape, strict=True)) for name, shape in shapes.items()}


def _check_coords(
    coords: Mapping[str, Any], dimensions: Mapping[str, Sequence[tuple[str | None, int]]]
) -> None:
    sizes = {
        axis or f"{name}_dim_{index}": size
        for name, axes in dimensions.items()
        for index, (axis, size) in enumerate(axes)
    }
    for axis, labels in coords.items():
        if axis not in sizes:
            raise ValueError(
                f"coords names {axis!r}, which is no dimension. A loaded result needs `model` to "
                f"know its plates. {suggest_name(axis, sizes)}"
            )
        if np.shape(labels) != (sizes[axis],):
            raise ValueError(f"coords[{axis!r}] must have length {sizes[axis]}.")


def _select_draws(
    result: RunRecord, draws: int | None, rng: np.random.Generator
) -> tuple[Sources, np.ndarray]:
    """Return indices into each SLP's draws, and their order in an array of chains × draws."""
    first = result.slps[0]
    chains, weights = first.posterior.chains, first.posterior.weights
    if len(result.slps) == 1 and chains and draws is None and not np.ptp(weights):
        indices = np.arange(len(weights))
        return [(first, indices)], indices.reshape(chains, -1)
    if draws is None:
        # ArviZ cannot detect repeated draws, so more draws than the ESS would overstate precision.
        draws = int(np.clip(result.effective_size, _MIN_DRAWS, _MAX_DRAWS))
    check_draw_count(draws)
    return result.resample(draws, rng), rng.permutation(draws)[None]


def _is_shared(result: RunRecord, name: str) -> bool:
    holders = result.holders(name)
    shapes = {slp.posterior.values[name].shape[1:] for slp in holders}
    return len(holders) == len(result.slps) and len(shapes) == 1 and all(shapes.pop())


def _sanitize_names(names: Sequence[str]) -> list[str]:
    """Rename names that contain a slash, which would create a group, or that are axis names."""
    used, sanitized = {"chain", "draw", *names}, []
    for name in names:
        if "/" in name or name in ("chain", "draw"):
            name = name.replace("/", ".")
            while name in used:
                name += "_"
            used.add(name)
        sanitized.append(name)
    return sanitized
