"""The models of `problems.large` that no change to the product was fitted to."""

from problems.large import samples, segments

PROBLEMS = [
    segments.create_methylation_domains,
    samples.create_gravity_surface,
    samples.create_policy_frailty,
]
