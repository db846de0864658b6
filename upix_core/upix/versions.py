"""The versions on which the numbers of a run depend."""

from __future__ import annotations

import functools
from importlib import metadata

import jax
import numpy as np
import numpyro


@functools.cache
def get_versions() -> dict[str, str]:
    others = {module.__name__: module.__version__ for module in (jax, numpyro, np)}
    return {"upix": metadata.version("upix"), **others}
