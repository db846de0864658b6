"""Running JAX code one operation at a time with NumPy, for replays."""

# Importing `operators` installs them on `Concrete`.
from upix.graph.eager import operators  # noqa: F401
from upix.graph.eager.concrete import Concrete, as_concrete
from upix.graph.eager.functions import evaluating, is_evaluating
from upix.graph.eager.host_function import HostFunction

__all__ = ["Concrete", "HostFunction", "as_concrete", "evaluating", "is_evaluating"]
