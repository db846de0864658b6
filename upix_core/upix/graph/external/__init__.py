"""Calls of functions that JAX cannot trace."""
