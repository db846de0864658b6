"""The one call."""

from __future__ import annotations

from typing import Any

import jax

from upix.dcc.loop import DCC
from upix.results.result import Result
from upix.staging.model import Model


def infer(model: Model, *, seed: int | jax.Array = 0, **options: Any) -> Result:
    """The posterior of a model whose structure may be random.

    Each strategy is a name or a configured object; `python -m upix` lists the names.

    Args:
        model: A function marked with `upix.model`, called with its data.
        seed: An int or a JAX key. One seed gives one answer, unless `max_seconds` is reached.

    Keyword Args:
        tolerance (float): The standard error allowed in any posterior probability, 0.01 by
            default. That of log Z is at most five times this.
        max_seconds (float): After this long (600) the best answer so far returns, with a warning.
        max_slps (int): The most SLPs to open (50,000).
        max_decisions (int): Longer paths (1,000) stay unexplored, and are an error if they matter.
        method: How each SLP is inferred ("auto"), or a function from an SLP to a method.
        kernel: The MCMC move, or a function from an SLP to one. The method chooses by default.
        estimator: How Z is estimated. The method's own way by default.
        proposer: How SLPs are found ("frontier").
        combiner: How SLPs are weighted ("evidence").
        scheduler: How work is allocated before the tolerance decides: "halving" or a `Halving`.
        executor: Where the work runs ("auto").
        initial_values: Dicts of values for some or all latent sites. Each opens its SLP, and the
            search for modes also starts from it. They change neither the posterior nor Z.
        progress (bool): Whether to show progress on a terminal or in a notebook.
        keep (Collection[str]): The names to store; all by default.
        checkpoint: A file that keeps the work as it is done. The same call resumes from it, and
            may have another tolerance or other limits.
        dtype: "float32" computes densities in single precision; their sums stay in double.

    Raises:
        ModelError: The model or its data are invalid.
        PluginError: A strategy's name is unknown.
        CheckpointError: The checkpoint belongs to another run, or is damaged.
        Interrupted: Ctrl-C was pressed. Its `result` is the answer so far.
    """
    return DCC[Any](model, **options).run(seed)
