"""Latent Gaussian models: a few shared coordinates, given which many local ones are near normal."""
