"""A run that draws every site from its distribution, the observed ones included."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpyro.distributions as dist

from upix.replay.constructors import DistributionCache
from upix.replay.predictive_run import PredictiveRun
from upix.slp.replicas import expand_to, is_factor, remove_observation


class PriorRun(PredictiveRun):
    """The concrete form of `upix.simulate`."""

    def __init__(
        self, distributions: DistributionCache, max_decisions: int, rng: np.random.Generator
    ) -> None:
        self._draws: dict[str, Any] = {}
        self._generator = rng
        super().__init__(distributions, max_decisions, self._draws, (), rng)

    def sample(self, name: str, distribution: dist.Distribution, observed: Any) -> Any:
        if observed is not None:
            if is_factor(distribution):
                return super().sample(name, distribution, observed)
            distribution = expand_to(distribution, np.shape(observed))
        form = self._find_closed_form(distribution)
        if form and (value := form.draw(self._generator)) is not None:
            self._draws[name] = value
        return super().sample(name, distribution, None)

    def process_message(self, msg: Any) -> None:
        remove_observation(msg)
        super().process_message(msg)
