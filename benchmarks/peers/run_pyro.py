"""Pyro's importance sampler, which allows any control flow."""

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Importance


def walk(measured):
    position, distance, step_count = pyro.sample("start", dist.Uniform(0.0, 3.0)), 0.0, 0
    while position > 0 and distance < 10:
        step_count += 1
        step = pyro.sample(f"step_{step_count}", dist.Uniform(-1.0, 1.0))
        position, distance = position + step, distance + step.abs()
    pyro.sample("measured", dist.Normal(distance, 0.1), obs=measured)


def sample_pedestrian(measured, query, tolerance, seed):
    pyro.set_rng_seed(seed)
    pyro.enable_validation(False)
    starts, weights, is_converged = np.empty(0), np.empty(0), False
    while not is_converged:
        batch = Importance(walk, num_samples=1000).run(torch.tensor(measured))
        starts = np.append(starts, [trace.nodes["start"]["value"] for trace in batch.exec_traces])
        weights = np.append(weights, np.exp(np.array(batch.log_weights, float)))
        size = weights.sum() ** 2 / (weights @ weights)
        is_converged = bool(size >= 0.25 / tolerance**2)
        yield {"estimate": query.compute_cdf(starts, weights), "is_converged": is_converged}
