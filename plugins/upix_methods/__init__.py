"""Annealing as a method and as an estimator, and the default method."""

from upix_methods.anneal import Anneal
from upix_methods.annealed_evidence import AnnealedEvidence
from upix_methods.auto.method import Auto
from upix_methods.auto.routes import Thresholds

__all__ = ["Anneal", "AnnealedEvidence", "Auto", "Thresholds"]
