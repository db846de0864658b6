"""BlackJAX's samplers as UPIX kernels, and its nested sampler as an estimator of Z."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upix_blackjax.kernels import MALA, MCLMC, NUTS, Slice
    from upix_blackjax.nested import Nested

__all__ = ["MALA", "MCLMC", "NUTS", "Nested", "Slice"]


def __getattr__(name: str) -> Any:
    # The entry point imports this package, and importing BlackJAX starts JAX's backend.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{'nested' if name == 'Nested' else 'kernels'}:{name}")
