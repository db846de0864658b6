"""Registers the executor "ray". Ray itself is imported only when a run opens it."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_executors(register: Register) -> None:
    register("ray", "upix_ray:Ray")
