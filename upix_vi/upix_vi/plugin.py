"""The plugin's entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_methods(register: Register) -> None:
    register("vi", "upix_vi:VI")


@hookimpl
def upix_register_estimators(register: Register) -> None:
    register("elbo", "upix_vi:ELBO")
