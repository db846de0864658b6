"""Other systems on the same problems, each used as its manual advises.

A system that estimates its own error yields successive reports, and stops as UPIX does: when the
standard error of every probability is within the tolerance.
"""
