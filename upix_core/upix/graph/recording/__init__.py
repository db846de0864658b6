"""Building nodes: by tracing JAX code, and directly from other nodes."""
