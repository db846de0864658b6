"""The groups of `make bench`. Each maps a name to a function from a scale to a `Case` or None."""
