"""Where tasks run. No algorithm knows about this layer."""
