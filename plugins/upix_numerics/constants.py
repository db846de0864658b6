"""Limits that several algorithms have for the same reason."""

#: In more dimensions, neither coordinate search nor a random walk gets far without gradients.
LOW_DIMENSION = 24
#: In more dimensions a dense covariance is too expensive to fit.
MAX_DENSE_DIMENSION = 512
#: A mode or a tail this many nats under the best has 3 · 10⁻⁴ of its mass, and is left out.
NEGLIGIBLE_LOG_RATIO = 8.0
#: An unbiased estimate of Z is this many nats too high under once in fifty (Markov's inequality).
MAX_LOG_OVERESTIMATE = 4.0
#: A proposal covers a point whose importance weight is within this many nats of the mean.
MAX_COVERED_LOG_WEIGHT = 2.0
