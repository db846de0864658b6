"""Variational message passing for conjugate models."""

from upix_vmp.method import VMP, marginal

__all__ = ["VMP", "marginal"]
