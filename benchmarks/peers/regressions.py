"""`programs.two_regressions` for nested samplers. The last axis is sd, intercept and slope."""

import numpy as np
from scipy import special


def transform_prior(cube):
    sd = (special.gammaincinv(3.0, cube[..., :1]) / 0.5) ** -0.5
    return np.concatenate([sd, 2 * sd * special.ndtri(cube[..., 1:])], axis=-1)


def create_log_likelihood(x, y):
    def compute_log_likelihood(parameters):
        sd, residuals = parameters[..., 0], y - parameters[..., 1:2] - parameters[..., 2:] * x
        return -0.5 * (residuals**2).sum(axis=-1) / sd**2 - len(y) * np.log(sd)

    return compute_log_likelihood
