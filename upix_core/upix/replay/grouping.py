"""Grouping concrete runs by the SLP that they lie in."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from upix.replay.concrete_run import UNSTAGED
from upix.slp.slp import SLP
from upix.slp.space import Values
from upix.slp.trace_group import TraceGroup
from upix.slp.tree import Path

#: The number of SLPs that one call stages for their exact paths.
MAX_STAGED_COUNT = 64


def group_runs(
    paths: Sequence[Path],
    labels: Sequence[str],
    values: Sequence[Mapping[str, np.ndarray]],
    stage: Callable[[int], SLP | None],
    max_staged_count: int = MAX_STAGED_COUNT,
) -> list[TraceGroup]:
    """Return one group for each path, in order of first occurrence.

    `stage` returns the SLP of the run at an index. It supplies the path and label of the largest
    groups whose path is only an identifier.
    """
    renamed: dict[Path, SLP] = {}
    counts = Counter(path for path in paths if path[:1] == (UNSTAGED,))
    for path, _ in counts.most_common(max_staged_count):
        if slp := stage(paths.index(path)):
            renamed[path] = slp
    members: defaultdict[Path, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        members[renamed[path].path if path in renamed else path].append(index)
    groups = []
    for path, indexes in members.items():
        slp = renamed.get(paths[indexes[0]])
        label = slp.label if slp else labels[indexes[0]]
        stacked = stack_values([values[index] for index in indexes])
        groups.append(TraceGroup(path, label, np.array(indexes), stacked))
    return groups


def stack_values(runs: Sequence[Mapping[str, np.ndarray]]) -> Values:
    """Return the arrays that all of `runs` have, with the runs along a new first axis."""
    if len(runs) == 1:
        return {name: np.array(value)[None] for name, value in runs[0].items()}
    names = (name for name in runs[0] if all(name in run for run in runs))
    return {name: np.array([run[name] for run in runs]) for name in names}
