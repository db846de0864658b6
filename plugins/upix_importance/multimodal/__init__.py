"""Z and draws from a set of modes: their enumeration, chains that jump between them, a bridge."""
