"""The subclass style for SMC, which can also continue with more data."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any, Self

import jax

from upix import Model, Result
from upix.api import SLP, Entry, Kernel, Method, Path
from upix.core import DCC
from upix_smc.data_update import DataUpdate
from upix_smc.method import SMC, SMCState


class SMCDCC[T](DCC[T]):
    """DCC with SMC on every SLP. Takes the keywords of `upix.infer` and those of `SMC`."""

    def __init__(self, model: Model, **options: Any) -> None:
        method_options = {
            field.name: options.pop(field.name) for field in fields(SMC) if field.name in options
        }
        self._options = dict(method=SMC(**method_options), **options)
        self._previous_entries: dict[Path, Entry] = {}
        self._final_entries: dict[Path, Entry] | None = None
        self._generation = 0
        super().__init__(model, **self._options)

    def get_SMC_rejuvenation_kernel(self, slp: SLP) -> Kernel | None:
        """Return the rejuvenation kernel or regime for `slp`; by default the run's `kernel`."""
        return super().kernel_for(slp)

    def run(self, seed: int | jax.Array = 0) -> Result:
        result = super().run(seed)
        self._final_entries = {
            entry.slp.path: entry for entry in self.standings() if isinstance(entry.state, SMCState)
        }
        return result

    def with_data(self, model: Model) -> Self:
        """Return a run of the same model with more data, which starts from this run's particles.

        An SLP restarts from its prior if its earlier data, priors or guards have changed.
        """
        if self._final_entries is None:
            raise ValueError("with_data needs a finished run. Call run() first.")
        updated = copy.copy(self)
        DCC.__init__(updated, model, **self._options)
        updated._previous_entries, updated._final_entries = self._final_entries, None
        updated._generation += 1
        return updated

    def kernel_for(self, slp: SLP) -> Kernel | None:
        return self.get_SMC_rejuvenation_kernel(slp)

    def method_for(self, slp: SLP) -> Method:
        method, entry = super().method_for(slp), self._previous_entries.get(slp.path)
        if entry and isinstance(method, SMC):
            return DataUpdate(method, entry.slp, entry.state, self._generation)
        return method
