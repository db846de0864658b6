"""One instance of every class in `numpyro.distributions`, as a function of a positive number."""

import jax.numpy as jnp
import numpy as np

from upix import dist

COVARIANCE = np.array([[1.0, 0.3], [0.3, 2.0]])
CORRELATION = np.array([[1.0, 0.3], [0.3, 1.0]])
CHOLESKY = np.linalg.cholesky(COVARIANCE)
LOC = np.array([0.2, -0.4])
WEIGHTS = np.array([0.2, 0.3, 0.5])


def squash(a):
    return a / (1 + a)


def create_simplex(a):
    return WEIGHTS**a / jnp.sum(WEIGHTS**a)


def create_mixing(a):
    return dist.Categorical(jnp.stack([squash(a), 1 - squash(a)]))


def transform(base, *parts):
    return dist.TransformedDistribution(base, list(parts))


#: Integer parameters are written as Python ints, as users write them.
FAMILIES = {
    "AsymmetricLaplace": lambda a: dist.AsymmetricLaplace(0, a, 2),
    "AsymmetricLaplaceQuantile": lambda a: dist.AsymmetricLaplaceQuantile(0, a, 0.3),
    "BernoulliLogits": lambda a: dist.Bernoulli(logits=a),
    "BernoulliProbs": lambda a: dist.Bernoulli(squash(a)),
    "Beta": lambda a: dist.Beta(2, a),
    "BetaBinomial": lambda a: dist.BetaBinomial(2, a, 5),
    "BetaNegativeBinomial": lambda a: dist.BetaNegativeBinomial(a, 4, 3),
    "BetaProportion": lambda a: dist.BetaProportion(squash(a), 4),
    "BinomialLogits": lambda a: dist.Binomial(5, logits=a),
    "BinomialProbs": lambda a: dist.Binomial(5, squash(a)),
    "CAR": lambda a: dist.CAR(LOC, 0.5, a, jnp.array([[0.0, 1.0], [1.0, 0.0]])),
    "CategoricalLogits": lambda a: dist.Categorical(logits=a * WEIGHTS),
    "CategoricalProbs": lambda a: dist.Categorical(create_simplex(a)),
    "Cauchy": lambda a: dist.Cauchy(0, a),
    "Chi2": lambda a: dist.Chi2(a),
    "CirculantNormal": lambda a: dist.CirculantNormal(
        jnp.zeros(4), covariance_rfft=a * jnp.array([2.0, 1.0, 0.5])
    ),
    "Dagum": lambda a: dist.Dagum(2, 3, a),
    "Delta": lambda a: dist.Delta(1.5, log_density=a),
    "Dirichlet": lambda a: dist.Dirichlet(a + WEIGHTS),
    "DirichletMultinomial": lambda a: dist.DirichletMultinomial(a * WEIGHTS, 4),
    "DiscreteUniform": lambda a: dist.DiscreteUniform(-1, 4),
    "DoublyTruncatedPowerLaw": lambda a: dist.DoublyTruncatedPowerLaw(-a, 1.0, 5.0),
    "EulerMaruyama": lambda a: dist.EulerMaruyama(
        jnp.arange(4.0), lambda x, t: (-a * x / 2, 0.5), dist.Normal(0, 1)
    ),
    "ExpandedDistribution": lambda a: dist.Exponential(a).expand([2]).to_event(1),
    "Exponential": lambda a: dist.Exponential(a),
    "FoldedDistribution": lambda a: dist.FoldedDistribution(dist.Normal(a, 1)),
    "Gamma": lambda a: dist.Gamma(a, 2),
    "GammaPoisson": lambda a: dist.GammaPoisson(3, a),
    "GaussianCopula": lambda a: dist.GaussianCopula(dist.Exponential(a), CORRELATION),
    "GaussianCopulaBeta": lambda a: dist.GaussianCopulaBeta(a, 2.0, CORRELATION),
    "GaussianRandomWalk": lambda a: dist.GaussianRandomWalk(a, 2),
    "GaussianStateSpace": lambda a: dist.GaussianStateSpace(2, jnp.eye(2) / 2, a * COVARIANCE),
    "GeometricLogits": lambda a: dist.Geometric(logits=a),
    "GeometricProbs": lambda a: dist.Geometric(squash(a)),
    "Gompertz": lambda a: dist.Gompertz(a, 2),
    "Gumbel": lambda a: dist.Gumbel(0, a),
    "HalfCauchy": lambda a: dist.HalfCauchy(a),
    "HalfNormal": lambda a: dist.HalfNormal(a),
    "HurdleGamma": lambda a: dist.HurdleGamma(0.3, 2, a),
    "HurdleLogNormal": lambda a: dist.HurdleLogNormal(0.3, 0, a),
    "HurdleLogits": lambda a: dist.HurdleDistribution(dist.Poisson(2), gate_logits=a),
    "HurdlePoisson": lambda a: dist.HurdlePoisson(0.3, a),
    "HurdleProbs": lambda a: dist.HurdleNegativeBinomial2(0.3, a, 3),
    "ImproperUniform": lambda a: dist.ImproperUniform(dist.constraints.positive, (), ()),
    "Independent": lambda a: dist.Uniform(LOC, a + 1).to_event(1),
    "IntervalCensoredDistribution": lambda a: dist.IntervalCensoredDistribution(
        dist.Normal(a, 1), False, False
    ),
    "InverseGamma": lambda a: dist.InverseGamma(a, 2),
    "InverseWishart": lambda a: dist.InverseWishart(4 + a, COVARIANCE),
    "InverseWishartCholesky": lambda a: dist.InverseWishartCholesky(4 + a, COVARIANCE),
    "Kumaraswamy": lambda a: dist.Kumaraswamy(2, a),
    "LKJ": lambda a: dist.LKJ(3, a),
    "LKJCholesky": lambda a: dist.LKJCholesky(3, a),
    "Laplace": lambda a: dist.Laplace(0, a),
    "LeftCensoredDistribution": lambda a: dist.LeftCensoredDistribution(dist.Gamma(2, a), True),
    "LeftTruncatedDistribution": lambda a: dist.TruncatedNormal(0, a, low=1),
    "LeftTruncatedGamma": lambda a: dist.TruncatedGamma(2, a, low=1.0),
    "Levy": lambda a: dist.Levy(1, a),
    "LogNormal": lambda a: dist.LogNormal(0, a),
    "LogUniform": lambda a: dist.LogUniform(1, 1 + a),
    "Logistic": lambda a: dist.Logistic(0, a),
    "LowRankMultivariateNormal": lambda a: dist.LowRankMultivariateNormal(
        LOC, CHOLESKY[:, :1], a * jnp.ones(2)
    ),
    "LowerTruncatedPowerLaw": lambda a: dist.LowerTruncatedPowerLaw(-1 - a, 2.0),
    "MaskedDistribution": lambda a: dist.Exponential(a).mask(np.array(True)),
    "MatrixNormal": lambda a: dist.MatrixNormal(COVARIANCE, a * CHOLESKY, CHOLESKY),
    "MixtureGeneral": lambda a: dist.Mixture(create_mixing(a), [dist.Normal(), dist.Laplace(a)]),
    "MixtureSameFamily": lambda a: dist.Mixture(create_mixing(a), dist.Normal(LOC, a)),
    "MultinomialLogits": lambda a: dist.Multinomial(4, logits=a * WEIGHTS),
    "MultinomialProbs": lambda a: dist.Multinomial(4, create_simplex(a)),
    "MultivariateNormal": lambda a: dist.MultivariateNormal(LOC, a * COVARIANCE),
    "MultivariateStudentT": lambda a: dist.MultivariateStudentT(4, LOC, a * CHOLESKY),
    "NegativeBinomial2": lambda a: dist.NegativeBinomial2(a, 3),
    "NegativeBinomialLogits": lambda a: dist.NegativeBinomial(3, logits=-a),
    "NegativeBinomialProbs": lambda a: dist.NegativeBinomial(3, probs=squash(a)),
    "Normal": lambda a: dist.Normal(0, a),
    "OrderedLogistic": lambda a: dist.OrderedLogistic(a, jnp.array([0.0, 2.0])),
    "Pareto": lambda a: dist.Pareto(a, 3),
    "Poisson": lambda a: dist.Poisson(a),
    "ProjectedNormal": lambda a: dist.ProjectedNormal(a * LOC),
    "RelaxedBernoulliLogits": lambda a: dist.RelaxedBernoulli(2, logits=a),
    "RightCensoredDistribution": lambda a: dist.RightCensoredDistribution(dist.Weibull(a, 2), True),
    "RightTruncatedDistribution": lambda a: dist.TruncatedDistribution(dist.Laplace(a), high=0),
    "RightTruncatedGamma": lambda a: dist.TruncatedGamma(2, a, high=1.0),
    "SineBivariateVonMises": lambda a: dist.SineBivariateVonMises(0.0, 1.0, a, 2.0, 0.5),
    "SineSkewed": lambda a: dist.SineSkewed(
        dist.VonMises(0.0, a).expand([1]).to_event(1), jnp.array([0.5])
    ),
    "SoftLaplace": lambda a: dist.SoftLaplace(0, a),
    "StudentT": lambda a: dist.StudentT(3, 0, a),
    "TransformedDistribution": lambda a: transform(
        dist.Exponential(2), dist.transforms.AffineTransform(1, -a)
    ),
    "TruncatedPolyaGamma": lambda a: dist.TruncatedPolyaGamma(),
    "TwoSidedTruncatedDistribution": lambda a: dist.TruncatedCauchy(a, 1, low=-1, high=3),
    "TwoSidedTruncatedGamma": lambda a: dist.TruncatedGamma(2, a, low=0.5, high=3.0),
    "Uniform": lambda a: dist.Uniform(0, a),
    "Unit": lambda a: dist.Unit(-a),
    "VonMises": lambda a: dist.VonMises(3, a),
    "Weibull": lambda a: dist.Weibull(a, 2),
    "Wishart": lambda a: dist.Wishart(3 + a, COVARIANCE),
    "WishartCholesky": lambda a: dist.WishartCholesky(3 + a, COVARIANCE),
    "ZeroInflatedLogits": lambda a: dist.ZeroInflatedDistribution(dist.Poisson(2), gate_logits=a),
    "ZeroInflatedPoisson": lambda a: dist.ZeroInflatedPoisson(0.3, a),
    "ZeroInflatedProbs": lambda a: dist.ZeroInflatedNegativeBinomial2(a, 3, gate=0.3),
    "ZeroSumNormal": lambda a: dist.ZeroSumNormal(a, (3,)),
}

#: Three values for each family whose support has no bijection.
VALUES = {
    "Delta": np.full(3, 1.5),
    "DirichletMultinomial": np.array([[4, 0, 0], [1, 1, 2], [0, 3, 1]]),
    "HurdleGamma": np.array([0.0, 0.5, 2.0]),
    "HurdleLogNormal": np.array([0.0, 0.5, 2.0]),
    "IntervalCensoredDistribution": np.array([[0.0, 1.0], [2.0, 2.0], [-1.0, 4.0]]),
    "MultinomialLogits": np.array([[4, 0, 0], [1, 1, 2], [0, 3, 1]]),
    "MultinomialProbs": np.array([[4, 0, 0], [1, 1, 2], [0, 3, 1]]),
    "ProjectedNormal": np.array([[0.6, 0.8], [1.0, 0.0], [-0.8, 0.6]]),
    "TransformedDistribution": np.array([0.9, 0.0, -2.0]),
    "Unit": np.empty((3, 0)),
}
