"""Variational inference on each SLP (Reichelt et al. 2022): method "vi"."""

import pkgutil
from typing import TYPE_CHECKING, Any

from numpyro import param

if TYPE_CHECKING:
    from upix_vi.dcc import VIDCC
    from upix_vi.evidence import ELBO, elbo_weights
    from upix_vi.guides import Family, Flow, FullRank, Guide, MeanField
    from upix_vi.method import VI
    from upix_vi.programs import GuideProgram

__all__ = [
    "ELBO",
    "VI",
    "VIDCC",
    "Family",
    "Flow",
    "FullRank",
    "Guide",
    "GuideProgram",
    "MeanField",
    "elbo_weights",
    "param",
]
_MODULE_NAMES = {"VIDCC": "dcc", "VI": "method", "GuideProgram": "programs"}
_MODULE_NAMES |= dict.fromkeys(["ELBO", "elbo_weights"], "evidence")


def __getattr__(name: str) -> Any:
    # Every run imports this package for its entry point, and optax is slow to import.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_MODULE_NAMES.get(name, 'guides')}:{name}")
