"""The plugin entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_proposers(register: Register) -> None:
    register("frontier", "upix_proposers:Frontier")
    register("prior", "upix_proposers:Prior")
    register("mutate", "upix_proposers:Mutate")
    register("edit", "upix_proposers:Edit")
    register("enumerate", "upix_proposers:Enumerate")
