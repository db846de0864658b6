"""Simulators in plain NumPy, with uniform priors and normal noise. Rows are parameter vectors.

The peers' environment imports this module too.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Simulator(NamedTuple):
    simulate: Callable[[np.ndarray], np.ndarray]
    lower: np.ndarray
    upper: np.ndarray
    true_parameters: np.ndarray
    noise_sd: float

    def create_log_likelihood(self) -> Callable[[np.ndarray], np.ndarray]:
        mean = self.simulate(self.true_parameters[None])[0]
        data = np.random.default_rng(0).normal(mean, self.noise_sd)
        return lambda x: -0.5 * (((self.simulate(x) - data) / self.noise_sd) ** 2).sum(axis=1)

    def transform_prior(self, cube: np.ndarray) -> np.ndarray:
        return self.lower + (self.upper - self.lower) * cube


def simulate_epidemic(log_parameters: np.ndarray) -> np.ndarray:
    """Return the log of the infectious fraction of an SEIR model, on every fourth of 80 days."""
    contact, onset, recovery, infectious = np.exp(log_parameters).T
    susceptible, exposed, history = 1 - 2 * infectious, infectious, []
    for _ in range(80):
        infections = -susceptible * np.expm1(-contact * infectious)
        onsets, recoveries = -exposed * np.expm1(-onset), -infectious * np.expm1(-recovery)
        susceptible, exposed = susceptible - infections, exposed + infections - onsets
        history.append(infectious := infectious + onsets - recoveries)
    return np.log(np.array(history[3::4]).T + 1e-5)


def simulate_sounding(log_parameters: np.ndarray) -> np.ndarray:
    """Return log10 apparent resistivity at 20 periods, from 3 resistivities and 2 thicknesses."""
    omega_mu = 2 * np.pi / np.logspace(-3, 2, 20) * 4e-7 * np.pi
    resistivities, thicknesses = np.split(10 ** log_parameters.T[..., None], [3])
    impedance = np.sqrt(1j * omega_mu * resistivities[2])
    for layer in (1, 0):
        intrinsic = np.sqrt(1j * omega_mu * resistivities[layer])
        factor = np.tanh(intrinsic / resistivities[layer] * thicknesses[layer])
        impedance = intrinsic * (impedance + intrinsic * factor) / (intrinsic + impedance * factor)
    return np.log10(np.abs(impedance) ** 2 / omega_mu)


SIMULATORS = {
    "epidemic": Simulator(
        simulate_epidemic,
        lower=np.array([-3.0, -3, -3, -10]),
        upper=np.array([1.0, 1, 1, -4]),
        true_parameters=np.array([-0.3, -1.2, -1.7, -7]),
        noise_sd=0.1,
    ),
    "sounding": Simulator(
        simulate_sounding,
        lower=np.array([0.0, 0, 0, 2, 2]),
        upper=np.full(5, 4.0),
        true_parameters=np.array([2.3, 1, 2.8, 2.9, 3.2]),
        noise_sd=0.03,
    ),
}
