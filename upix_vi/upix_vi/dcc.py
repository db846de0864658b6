"""The subclass style for variational inference."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

from upix import Model
from upix.api import SLP, Method
from upix.core import DCC
from upix_vi.method import VI


class VIDCC[T](DCC[T]):
    """DCC with a guide for every SLP. Takes the keywords of `upix.infer` and those of `VI`."""

    def __init__(self, model: Model, **options: Any) -> None:
        method_options = {
            field.name: options.pop(field.name) for field in fields(VI) if field.name in options
        }
        self.method = VI(**method_options)
        super().__init__(model, method=self.method, **options)

    def get_guide(self, slp: SLP) -> Any:
        """Return the guide for `slp`, in any form that `VI` takes; by default the run's `guide`."""
        return self.method.guide

    def method_for(self, slp: SLP) -> Method:
        return replace(self.method, guide=self.get_guide(slp))
