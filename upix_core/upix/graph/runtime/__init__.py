"""Running a graph on a batch: interpreted with NumPy or compiled by XLA."""
