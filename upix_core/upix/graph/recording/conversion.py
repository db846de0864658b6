"""Data as users hold it, converted to NumPy arrays of numbers or refused."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np


class DataError(TypeError):
    """Data that cannot be read as numbers without a guess. The message names the cause."""


def convert_to_array(data: Any) -> np.ndarray:
    """Return an array, list or column of pandas, polars or xarray as an array of numbers.

    None and `pandas.NA` become NaN.

    Raises:
        DataError: `data` has masked entries, dates, durations or text.
    """
    if type(data) is np.ndarray and data.dtype.kind in "biufc":
        return data
    if isinstance(data, list | tuple) and any(isinstance(x, np.ma.MaskedArray) for x in data):
        data = np.ma.stack(data)
    if np.ma.is_masked(data):
        raise DataError(
            f"a masked array has {np.ma.count_masked(data)} masked entries, whose mask JAX "
            "would ignore. Drop those rows, or use array.filled(0) and mask the distribution"
        )
    array = np.asarray(data)
    if array.dtype.kind in "biufc":
        return array
    times = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    if array.dtype.kind in "mM" or any(isinstance(item, times) for item in array.flat):
        raise DataError(
            "dates and durations are not numbers until they have a unit. Subtract an origin from "
            "dates, and divide by a unit such as np.timedelta64(1, 'D')"
        )
    try:
        return (
            data.to_numpy(float, na_value=np.nan) if hasattr(data, "iloc") else array.astype(float)
        )
    except (TypeError, ValueError) as error:
        raise DataError(f"the data are not an array of numbers ({error})") from None
