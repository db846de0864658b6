"""Which of 100 correlated predictors belong in a regression on 80 simulated rows?

The loop has 2¹⁰⁰ paths. They are merged into one program, in which chains flip the indicators.
"""

import numpy as np

import upix
from upix import dist, model, sample


@model
def sparse_regression(x, y, inclusion_probability):
    prediction = sample("intercept", dist.Normal(0.0, 2.0))
    for index, column in enumerate(x.T):
        if sample(f"included_{index}", dist.Bernoulli(inclusion_probability)):
            prediction = prediction + sample(f"slope_{index}", dist.Normal(0.0, 1.0)) * column
    sample("y", dist.Normal(prediction, sample("noise", dist.HalfNormal(2.0))), observed=y)


def main(quick: bool = False) -> None:
    predictor_count, tolerance = (8, 0.2) if quick else (100, 0.03)
    rng = np.random.default_rng(0)
    x = 0.8 * rng.normal(size=(80, predictor_count)) + 0.6 * rng.normal(size=(80, 1))
    slopes = np.zeros(predictor_count)
    slopes[:: predictor_count // 4] = 1.5, -1.0, 0.7, 0.4
    y = 0.5 + x @ slopes + rng.normal(size=len(x))
    program = sparse_regression(x, y, 4 / predictor_count)
    result = upix.infer(program, method="rjmcmc", tolerance=tolerance)
    inclusion = np.array([result.mean(f"included_{index}") for index in range(predictor_count)])
    print(f"The draws lie in {len(result.slps)} of 2^{predictor_count} subsets")
    for index in np.argsort(-inclusion)[:8]:
        print(f"predictor {index:2}, true slope {slopes[index]:4}: included {inclusion[index]:.2f}")


if __name__ == "__main__":
    main()
