"""The entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_estimators(register: Register) -> None:
    register("prior", "upix_estimators:PriorSampling")
    register("importance", "upix_estimators:FittedImportance")
    register("bridge", "upix_estimators:Bridge")
