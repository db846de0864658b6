"""The result of a run. It holds only plain data, and needs neither model nor plugins."""
