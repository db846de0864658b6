"""The plugin's entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_kernels(register: Register) -> None:
    register("nuts", "upix_blackjax.kernels:NUTS")
    register("mala", "upix_blackjax.kernels:MALA")
    register("mclmc", "upix_blackjax.kernels:MCLMC")
    register("slice", "upix_blackjax.kernels:Slice")


@hookimpl
def upix_register_estimators(register: Register) -> None:
    register("nested", "upix_blackjax.nested:Nested")
