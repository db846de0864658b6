"""The entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_methods(register: Register) -> None:
    register("auto", "upix_methods.auto.method:create_default_method")
