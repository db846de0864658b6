"""The core's own executors, registered as any plugin's would be."""

from upix.plugins.hooks import hookimpl
from upix.plugins.protocols import Register


@hookimpl
def upix_register_executors(register: Register) -> None:
    register("serial", "upix.parallel.serial:Serial")
    register("auto", "upix.parallel.auto:Auto")
    register("threads", "upix.parallel.devices:Threads")
    register("processes", "upix.parallel.processes:Processes")
    register("devices", "upix.parallel.devices:Devices")
    register("plates", "upix.parallel.plates:Plates")
