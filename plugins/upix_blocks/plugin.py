"""The plugin entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_kernels(register: Register) -> None:
    register("blockwise", "upix_blocks:Blockwise")
