"""Importance sampling from one fitted proposal, and the builders of such proposals."""
