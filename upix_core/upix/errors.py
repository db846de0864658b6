"""The errors and warnings that UPIX raises."""


class ModelError(Exception):
    """An error in the model or its data. The message names the site and the line."""


class PluginError(Exception):
    """A strategy that is unknown, ambiguous or failed to load."""


class CheckpointError(Exception):
    """A checkpoint that belongs to another run, is damaged, or cannot hold a method's state."""


class ReweightingError(ValueError):
    """A result's draws do not cover the posterior of another model."""


class ConvergenceWarning(UserWarning):
    """The run stopped at a limit before it met its tolerance."""
