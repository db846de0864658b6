"""The plugin entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_combiners(register: Register) -> None:
    register("evidence", "upix_combiners:ByEvidence")
