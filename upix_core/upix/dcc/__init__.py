"""The Divide-Conquer-Combine loop."""
