"""A model with its exact answer, and the integrals that the answers come from."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

import upix


@dataclass(frozen=True)
class Problem:
    model: upix.Model
    log_evidence: float
    #: The name of a discrete quantity, whose posterior is `pmf`.
    quantity: str
    pmf: dict

    def error(self, result):
        """The largest error in any probability of the quantity."""
        found = result.pmf(self.quantity)
        return max(abs(found.get(key, 0) - self.pmf.get(key, 0)) for key in {*found, *self.pmf})


def problem(model, quantity, log_joint, first=0):
    """From the log joint probability of the data and each value, counting from `first`."""
    log_joint = np.asarray(log_joint, float)
    pmf = dict(enumerate(special.softmax(log_joint).tolist(), first))
    return Problem(model, float(special.logsumexp(log_joint)), quantity, pmf)


def nodes(low, high, count):
    """Gauss–Legendre points, and the logs of their weights."""
    points, weights = special.roots_legendre(count)
    return low + (high - low) * (points + 1) / 2, np.log(weights * (high - low) / 2)


def log_integral(log_density, low, high, count=600):
    """Over the last axis of what `log_density` gives for a vector of points."""
    points, log_weights = nodes(low, high, count)
    return special.logsumexp(log_density(points) + log_weights, axis=-1)


def integrate_around_mode(log_density, start, count):
    """Gauss–Hermite quadrature around the one mode of `log_density(rows)`."""
    mode = optimize.minimize(lambda x: -log_density(x[None])[0], start).x
    size, step = len(mode), 1e-3
    offsets = step * np.eye(size)
    corners = [(a * b, mode + a * offsets + b * offsets[:, None]) for a in (1, -1) for b in (1, -1)]
    hessian = sum(sign * log_density(rows.reshape(-1, size)) for sign, rows in corners)
    cholesky_factor = np.linalg.cholesky(
        np.linalg.inv(-hessian.reshape(size, size) / (2 * step) ** 2)
    )

    axis, weights = special.roots_hermitenorm(count)
    points = mode + np.array(list(itertools.product(axis, repeat=size))) @ cholesky_factor.T
    log_weights = functools.reduce(np.add.outer, [np.log(weights) + axis**2 / 2] * size)
    log_densities = [log_density(rows) for rows in np.array_split(points, 1 + len(points) // 2000)]
    terms = np.concatenate(log_densities) + log_weights.ravel()
    return special.logsumexp(terms) + np.log(np.diag(cholesky_factor)).sum()


def gram_evidence(gram, projection, y, prior_sd, noise_sd):
    """log p(y) of a linear model with normal weights, from XᵀX and Xᵀy. Leading axes broadcast."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    components = np.einsum("...ij,...i->...j", eigenvectors, projection)
    variance = np.asarray(noise_sd, float) ** 2
    ridge = variance[..., None] / prior_sd**2
    residual = y @ y - (components**2 / (eigenvalues + ridge)).sum(-1)
    log_determinant = len(y) * np.log(2 * np.pi * variance) + np.log1p(eigenvalues / ridge).sum(-1)
    return -(residual / variance + log_determinant) / 2


def linear_evidence(design, y, prior_sd, noise_sd):
    transposed = np.swapaxes(design, -1, -2)
    return gram_evidence(transposed @ design, transposed @ y, y, prior_sd, noise_sd)


def evidence_with_unknown_noise(design, y, prior_sd, noise_prior):
    """As `linear_evidence`, with the noise's scale drawn from a frozen SciPy distribution."""

    def log_density(log_sd):
        sd = np.exp(log_sd)
        return linear_evidence(design, y, prior_sd, sd) + noise_prior.logpdf(sd) + log_sd

    coarse_grid = np.linspace(-8, 8, 1601)
    mode, width = coarse_grid[np.argmax(log_density(coarse_grid))], 12 / np.sqrt(len(y))
    return log_integral(log_density, mode - width, mode + width, 200)
