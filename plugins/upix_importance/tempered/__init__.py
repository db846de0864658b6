"""Importance sampling along a tempered path, with few evaluations and no gradient."""
