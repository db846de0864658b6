"""Runs of a model on concrete values, for models with too many paths to stage each."""
