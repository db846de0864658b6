"""Keeping the garbage collector out of the import of UPIX and its dependencies."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Pause the cyclic collector within this, and then move all objects to its oldest generation.

    JAX, SciPy and NumPyro create hundreds of thousands of objects that live as long as the process.
    None may stay frozen: that would include the user's globals, whose open files would then not be
    flushed at exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        if was_enabled:
            gc.enable()
