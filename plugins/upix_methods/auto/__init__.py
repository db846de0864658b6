"""Method "auto", a plugin of its own: a table of routes, and the loop that tries them."""
