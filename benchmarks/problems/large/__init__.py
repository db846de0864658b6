"""Models at real size. `LARGE_PROBLEMS` has those that were used to find and fix faults.

The others are listed in `held_out/large.py`. A run takes tens of seconds, so none is in `PROBLEMS`.
"""

from problems.large import samples, segments, structures

LARGE_PROBLEMS = {
    "volatility_regimes": segments.create_volatility_regimes,
    "river_flow_partition": segments.create_river_flow_partition,
    "spike_context_tree": structures.create_spike_context_tree,
    "gene_network": structures.create_gene_network,
    "adverse_events": structures.create_adverse_events,
    "quantal_release": samples.create_quantal_release,
}
