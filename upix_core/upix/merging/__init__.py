"""If-conversion: all paths of a model with two-way branches as one masked program."""
