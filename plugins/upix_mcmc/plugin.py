"""The plugin's entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_methods(register: Register) -> None:
    register("mcmc", "upix_mcmc:MCMC")
