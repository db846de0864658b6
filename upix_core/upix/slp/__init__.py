"""Straight-line programs: their registry, and all that is derived from their statements."""
