"""Rates of many clinics, pooled. UPIX finds the groups, and updates or integrates them at once."""

import numpy as np

import upix
from upix import dist, model, plate, sample


@model
def clinics(patients, recovered):
    mean = sample("mean", dist.Normal(0.0, 2.0))
    spread = sample("spread", dist.HalfNormal(1.0))
    with plate("clinics", len(patients)):
        log_odds = sample("log_odds", dist.Normal(mean, spread))
        sample("recovered", dist.Binomial(patients, logits=log_odds), observed=recovered)


def main(quick: bool = False) -> None:
    rng = np.random.default_rng(0)
    patients = rng.integers(5, 80, 32 if quick else 300)
    recovered = rng.binomial(patients, 1 / (1 + np.exp(-rng.normal(0.8, 0.5, len(patients)))))
    result = upix.infer(clinics(patients, recovered), tolerance=0.05 if quick else 0.01)
    for name in ("mean", "spread"):
        print(f"{name}: {result.mean(name):.3f} ± {result.sd(name):.3f}")
    print(f"log Z: {result.log_evidence:.2f} ± {result.log_evidence_se:.2f}")


if __name__ == "__main__":
    main()
