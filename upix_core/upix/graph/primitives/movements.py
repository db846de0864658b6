"""The primitives in which each output element is a copy of one input element, by their names."""

#: These keep the order of the elements, and may repeat them.
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
#: These have one input, and copy no memory in NumPy.
VIEWS = RESHAPES | {"rev", "slice", "transpose"}
#: These copy from their first input, at the indexes that the other inputs hold.
LOOKUPS = frozenset({"dynamic_slice", "gather"})
#: These copy from all of their inputs.
JOINS = frozenset({"concatenate", "stack"})
#: The common data movements. Each has one result, and `derive_movement` applies to it.
MOVEMENTS = VIEWS | LOOKUPS | JOINS
#: With the rarer ones, of which "split" and "unstack" have several results.
ALL_MOVEMENTS = MOVEMENTS | {"pad", "split", "tile", "unstack"}
