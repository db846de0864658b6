"""Which predictors belong in a regression? Each subset of them is one SLP.

Under Zellner's g-prior the coefficients integrate out, so an SLP has nothing left to infer and
the model may use plain NumPy.
"""

import numpy as np

import upix
from upix import dist, factor, model, sample


@model
def selection(x, y):
    row_count, column_count = x.shape
    included = [j for j in range(column_count) if sample(f"use_{j}", dist.Bernoulli(0.5))]
    residual = y - x[:, included] @ np.linalg.lstsq(x[:, included], y)[0]
    g, unexplained = row_count, residual @ residual / (y @ y)
    twice_log_evidence = (row_count - 1 - len(included)) * np.log1p(g) - (row_count - 1) * np.log1p(
        g * unexplained
    )
    factor("fit", twice_log_evidence / 2)


def main(quick: bool = False) -> None:
    rng = np.random.default_rng(0)
    effects = np.array([1.0, 0.0, -0.5, 0.3] + [0.0] * (0 if quick else 10))
    x = rng.normal(size=(60, len(effects)))
    y = x @ effects + rng.normal(size=len(x))
    result = upix.infer(selection(x - x.mean(axis=0), y - y.mean()))
    print(f"{len(result.slps)} of {2 ** len(effects)} subsets were opened")
    for j, effect in enumerate(effects):
        print(f"predictor {j:2}, true effect {effect:4}: included {result.mean(f'use_{j}'):.2f}")


if __name__ == "__main__":
    main()
