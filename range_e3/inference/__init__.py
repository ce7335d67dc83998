"""A trained model at work: frozen, replayed from a tape, and as an ASE calculator."""
