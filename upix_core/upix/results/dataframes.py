"""The tables of the summary as pandas DataFrames, unrounded and in full."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from upix.results.posterior import Mixture
from upix.results.record import RunRecord
from upix.results.summary import select_sample
from upix.results.tables import import_pandas

if TYPE_CHECKING:
    from pandas import DataFrame


_SLP_FIELDS = ("weight", "weight_se", "log_evidence", "log_evidence_se", "log_prior_mass")
_QUANTILES = {"5%": 0.05, "50%": 0.5, "95%": 0.95}
_MAX_SORTED = 20_000


def tabulate_slps(result: RunRecord) -> DataFrame:
    rows = []
    for slp in result.slps:
        factor = math.nan, math.nan
        with contextlib.suppress(ValueError):
            factor = result.log_bayes_factor(slp, 0)
        rows.append(
            {name: math.nan if (x := getattr(slp, name)) is None else x for name in _SLP_FIELDS}
            | {"log_bayes_factor": factor[0], "effective_size": slp.diagnostics["effective_size"]}
            | {"is_rough": slp.is_rough, "method": slp.diagnostics.get("method")}
        )
    return import_pandas().DataFrame(rows, [slp.label for slp in result.slps]).rename_axis("slp")


def tabulate_variables(mixture: Mixture[Any], names: Collection[str] | None) -> DataFrame:
    rows = [
        row for x in (mixture.names if names is None else names) for row in _list_rows(mixture, x)
    ]
    columns = ["variable", "exists", "mean", "sd", *_QUANTILES, "given"]
    return import_pandas().DataFrame(rows, columns=columns).set_index("variable")


def _list_rows(mixture: Mixture[Any], name: str) -> Iterator[dict[str, Any]]:
    groups, exists = mixture.by_shape(name), mixture.exists(name)
    if any(group.is_text for group in groups):
        for value, prob in mixture.pmf(name).items():
            yield {"variable": f"{name} = {value}", "exists": prob * exists}
        return
    sample, slp = select_sample(mixture, name, groups)
    columns = {"mean": sample.mean(), "sd": sample.sd()}
    sample = sample.thinned(_MAX_SORTED) if sample.weights.ndim == 1 else sample
    columns |= zip(_QUANTILES, sample.quantile(list(_QUANTILES.values())), strict=True)
    for index in np.ndindex(sample.values.shape[1:]):
        yield {
            "variable": f"{name}[{','.join(map(str, index))}]" if index else name,
            "exists": slp.weight if slp else exists,
            "given": slp and slp.label,
        } | {head: float(column[index]) for head, column in columns.items()}
