"""Travel-time tomography with an unknown number of Voronoi cells, on simulated straight rays.

Each pixel takes the slowness of its nearest nucleus, and a travel time is the integral of the
slowness along a ray. The posterior mean is a smooth map, although each draw is piecewise constant.
"""

import numpy as np

import upix
from upix import dist, model, sample

NOISE = 0.03


@model
def tomography(pixels, path_lengths, travel_times, max_cell_count):
    k = sample("k", dist.DiscreteUniform(1, max_cell_count))
    nuclei = sample("nuclei", dist.Uniform(0.0, 1.0).expand([k, 2]))
    slownesses = sample("slownesses", dist.Normal(1.0, 0.2).expand([k]))
    slowness_map = slownesses[((pixels[:, None] - nuclei) ** 2).sum(axis=-1).argmin(axis=1)]
    sample("times", dist.Normal(path_lengths @ slowness_map, NOISE), observed=travel_times)
    return slowness_map


def compute_path_lengths(starts, ends, side):
    """Return each ray's length in each of the `side` × `side` pixels, by the midpoint rule."""
    fractions = (np.arange(200) + 0.5) / 200
    rows = []
    for start, end in zip(starts, ends, strict=True):
        points = start + fractions[:, None] * (end - start)
        counts = np.histogram2d(*points.T, bins=side, range=[(0, 1), (0, 1)])[0]
        rows.append(counts.ravel() * np.linalg.norm(end - start) / len(fractions))
    return np.array(rows)


def main(quick: bool = False) -> None:
    side, ray_count, max_cell_count, tolerance = (4, 10, 3, 0.2) if quick else (10, 60, 20, 0.05)
    rng = np.random.default_rng(0)
    pixels = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    slowness_map = np.where(np.linalg.norm(pixels - [0.7, 0.6], axis=1) < 0.35, 1.25, 0.9)
    path_lengths = compute_path_lengths(*rng.uniform(size=(2, ray_count, 2)), side)
    travel_times = path_lengths @ slowness_map + NOISE * rng.normal(size=ray_count)
    program = tomography(pixels, path_lengths, travel_times, max_cell_count)
    result = upix.infer(program, method="rjmcmc", tolerance=tolerance)
    print(f"Posterior mean slowness, from {result.mean('k'):.1f} cells on average:")
    print(result.mean("return").reshape(side, side).round(2))


if __name__ == "__main__":
    main()
