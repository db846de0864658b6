"""The factor graph of an SLP, element by element."""
