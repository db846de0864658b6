"""The plugin entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_combiners(register: Register) -> None:
    register("stacking", "upix_stacking:Stacking")
