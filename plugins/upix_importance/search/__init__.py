"""The search for modes: optimization, Laplace fits, and attempts to refute a posterior sample."""
