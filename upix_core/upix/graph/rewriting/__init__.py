"""Transformations from a graph to another with the same values."""
