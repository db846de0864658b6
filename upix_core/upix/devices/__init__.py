"""Where arrays live, and how work is sharded over devices."""
