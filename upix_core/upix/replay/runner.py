"""What the concrete runs of one model share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from upix.replay.concrete_run import ConcreteRun
from upix.replay.constructors import DistributionCache
from upix.slp.arguments import DataForms
from upix.slp.slp import Registry
from upix.staging.model import Model

_MAX_KEPT_SLPS = 64


class Runner:
    """Executes concrete runs of one model, with the form of its data that last worked."""

    def __init__(self, model: Model, max_decisions: int) -> None:
        self._model, self._max_decisions = model, max_decisions
        self._distributions = DistributionCache()
        self._data_forms = DataForms(model)
        self._data_form = next(iter(self._data_forms))
        self._registry = Registry(model, max_decisions)

    def execute[Run: ConcreteRun](self, kind: Callable[..., Run], *arguments: Any) -> Run:
        """Return a finished run of class `kind`. It has failed only if every form fails."""
        arguments = (self._distributions, self._max_decisions, *arguments)
        (run := kind(*arguments)).execute(self._data_form)
        if run.ending == "failed":
            for form in self._data_forms:
                if form is not self._data_form:
                    (run := kind(*arguments)).execute(form)
                if run.ending != "failed":
                    self._data_form = form
                    break
        return run

    def get_registry(self) -> Registry:
        """Return a registry to stage one trace in. It is replaced when it has grown large."""
        if sum(1 for _ in self._registry.slps()) >= _MAX_KEPT_SLPS:
            self._registry = Registry(self._model, self._max_decisions)
        return self._registry
