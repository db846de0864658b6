"""The core's executors, for `executor=Processes(workers=4)` and the like."""

from upix.parallel.auto import Auto
from upix.parallel.devices import Devices, Threads
from upix.parallel.plates import Plates
from upix.parallel.processes import Processes
from upix.parallel.serial import Serial

__all__ = ["Auto", "Devices", "Plates", "Processes", "Serial", "Threads"]
