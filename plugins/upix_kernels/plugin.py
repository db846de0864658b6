"""The plugin's entry point."""

from upix import hookimpl
from upix.api import Register


@hookimpl
def upix_register_kernels(register: Register) -> None:
    register("rw", "upix_kernels:RW")
    register("hmc", "upix_kernels:HMC")
    register("gibbs", "upix_kernels:Gibbs")
    register("dhmc", "upix_kernels:DHMC")
    register("agess", "upix_kernels:AGESS")
    register("tempering", "upix_kernels:Tempering")
    register("pcn", "upix_kernels:PCN")
    register("auto", "upix_kernels:AutoKernel")
