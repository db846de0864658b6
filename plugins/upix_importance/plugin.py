"""The entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_methods(register: Register) -> None:
    register("importance", "upix_importance:Importance")
